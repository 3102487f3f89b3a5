//! Logs, exec, attach and port-forward. Each becomes the same request to the management cluster's API.

use anyhow::Result;
use http::{Request, StatusCode};
use hyper::body::Incoming;
use hyper_util::rt::TokioIo;
use kube::client::Body;
use url::form_urlencoded::{Serializer, parse};

use super::{Response, plain};
use crate::{Syncer, What};

/// A kubelet's name for each parameter, and the API's.
const PARAMETERS: [(&str, &str); 14] = [
    ("command", "command"),
    ("input", "stdin"),
    ("output", "stdout"),
    ("error", "stderr"),
    ("tty", "tty"),
    ("port", "ports"),
    ("follow", "follow"),
    ("limitBytes", "limitBytes"),
    ("previous", "previous"),
    ("sinceSeconds", "sinceSeconds"),
    ("sinceTime", "sinceTime"),
    ("stream", "stream"),
    ("tailLines", "tailLines"),
    ("timestamps", "timestamps"),
];
const HEADERS: [&str; 6] = [
    "connection",
    "upgrade",
    "x-stream-protocol-version",
    "sec-websocket-key",
    "sec-websocket-protocol",
    "sec-websocket-version",
];

/// The path and the query in the management cluster, where the pod is in `workloads`.
fn target(path: &str, query: &str, workloads: &str) -> Option<String> {
    let (subresource, namespace, pod, container) = match path.split('/').collect::<Vec<_>>()[..] {
        ["", "containerLogs", namespace, pod, container] => ("log", namespace, pod, Some(container)),
        ["", verb @ ("attach" | "exec"), namespace, pod, container] => (verb, namespace, pod, Some(container)),
        ["", "portForward", namespace, pod] => ("portforward", namespace, pod, None),
        _ => return None,
    };
    let mut asked = Serializer::new(String::new());
    asked.extend_pairs(container.map(|name| ("container", name)));
    for (name, value) in parse(query.as_bytes()) {
        asked.extend_pairs(PARAMETERS.iter().find(|(own, _)| *own == name).map(|(_, theirs)| (theirs, value)));
    }
    let name = What::Pod.at(namespace, pod).management_name();
    Some(format!("/api/v1/namespaces/{workloads}/pods/{name}/{subresource}?{}", asked.finish()))
}

pub async fn relay(syncer: &Syncer, mut request: Request<Incoming>) -> Result<Response> {
    let Some(target) =
        target(request.uri().path(), request.uri().query().unwrap_or_default(), &syncer.config.namespace)
    else {
        return Ok(plain(
            StatusCode::NOT_FOUND,
            "shared workers serve only logs, exec, attach and port-forward".into(),
        ));
    };
    let mut outward = Request::builder().method(request.method()).uri(target);
    for (name, value) in request.headers().iter().filter(|(name, _)| HEADERS.contains(&name.as_str())) {
        outward = outward.header(name, value);
    }
    let mut response = syncer.streams.send(outward.body(Body::empty())?).await?;
    if response.status() == StatusCode::SWITCHING_PROTOCOLS {
        let (caller, pod) = (hyper::upgrade::on(&mut request), hyper::upgrade::on(&mut response));
        tokio::spawn(async move {
            let (caller, pod) = tokio::try_join!(caller, pod).ok()?;
            tokio::io::copy_bidirectional(&mut TokioIo::new(caller), &mut TokioIo::new(pod)).await.ok()
        });
    }
    Ok(response)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_request_reaches_only_a_subresource_of_the_tenants_own_pod() {
        let pod = format!("/api/v1/namespaces/w/pods/{}", What::Pod.at("n", "p").management_name());
        let exec = target("/exec/n/p/c&x=1", "command=a+b&command=%26&input=1&container=other", "w");
        assert_eq!(exec, Some(format!("{pod}/exec?container=c%26x%3D1&command=a+b&command=%26&stdin=1")));
        assert!(!target("/containerLogs/../../c", "", "w").unwrap().contains(".."));
        for path in ["/pods", "/run/n/p/c", "/logs/", "/exec/n/p/c/d"] {
            assert_eq!(target(path, "", "w"), None);
        }
    }
}
