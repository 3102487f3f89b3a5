//! Who gets into a tenant besides its admin, and the record of what they do.

use anyhow::{Context, Result, ensure};
use aws_lc_rs::signature::{ECDSA_P256_SHA256_FIXED_SIGNING, EcdsaKeyPair, KeyPair};
use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD as BASE64;
use berth_e2e::{Background, Run, Space, eventually, refusal};
use berth_pki::{Authority, Leaf};
use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};

const ISSUER_HOST: &str = "management.sandbox.local";

/// An OpenID Connect issuer's two documents, served over TLS on the management machine.
struct Issuer {
    url: String,
    ca: String,
    key: EcdsaKeyPair,
    _server: Background,
}

impl Issuer {
    fn start(space: &Space) -> Result<Self> {
        // The server of an earlier run may not have timed out yet.
        let port = 20_000 + std::process::id() % 9000;
        let (now, url) = (Timestamp::now(), format!("https://{ISSUER_HOST}:{port}"));
        let authority = Authority::generate("issuer", now)?;
        let tls = authority.issue(&Leaf::server("issuer", [ISSUER_HOST.into()]), SignedDuration::from_hours(1), now)?;
        let key = EcdsaKeyPair::generate(&ECDSA_P256_SHA256_FIXED_SIGNING)?;
        let (x, y) = key.public_key().as_ref()[1..].split_at(32);
        let keys = json!({ "keys": [{ "kty": "EC", "crv": "P-256", "alg": "ES256", "x": BASE64.encode(x), "y": BASE64.encode(y) }] });
        let discovery = json!({ "issuer": url, "jwks_uri": format!("{url}/keys"), "id_token_signing_alg_values_supported": ["ES256"] });
        let script = r#"mkdir -p /run/issuer/.well-known; cd /run/issuer; cat >../issuer.pem
            echo "$1" >.well-known/openid-configuration; echo "$2" >keys
            exec timeout 900 openssl s_server -quiet -WWW -cert ../issuer.pem -accept "$3""#;
        let mut serve = space.lab.bare_berth("sandbox exec management -- sh -ec");
        serve.args([script, "serve", &discovery.to_string(), &keys.to_string(), &port.to_string()]);
        Ok(Self {
            url,
            ca: authority.pair().public.clone(),
            key,
            _server: serve.start_with(&(tls.public + &tls.private))?,
        })
    }

    fn token(&self, audience: &str) -> Result<String> {
        let expires = Timestamp::now().as_second() + 3600;
        let claims =
            json!({ "iss": self.url, "aud": audience, "exp": expires, "sub": "ada", "groups": ["dev", "ops"] });
        let message = [json!({ "alg": "ES256" }), claims].map(|part| BASE64.encode(part.to_string())).join(".");
        let signature = self.key.sign(&aws_lc_rs::rand::SystemRandom::new(), message.as_bytes())?;
        Ok(format!("{message}.{}", BASE64.encode(signature)))
    }
}

#[test]
fn users_get_in_by_token_or_short_lived_certificate_and_are_audited() -> Result<()> {
    Space::test("access", |space| {
        let issuer = Issuer::start(space)?;
        let settings = json!({
            "oidc": { "issuerURL": issuer.url, "clientID": "berth", "caBundle": issuer.ca },
            "audit": { "level": "None", "rules": [{ "level": "Request", "userGroups": ["oidc:dev"], "kinds": ["deployments.apps"] }] },
        });
        let tenant = space.create("demo", &json!({ "controlPlane": settings }), 0)?;
        tenant.kubectl.run("create rolebinding viewers --clusterrole=view --group=oidc:ops --group=readers")?;

        let with_token = |audience| {
            let mut config: Value = serde_json::from_str(&tenant.kubectl.run("config view --raw -o json")?)?;
            config["users"][0]["user"] = json!({ "token": issuer.token(audience)? });
            anyhow::Ok(tenant.kubectl.with_kubeconfig(space.file(audience, &config.to_string())?))
        };
        let ada = with_token("berth")?;
        eventually(|| ada.run("get deployments"))?;
        refusal(ada.run("get secrets"), "User \"oidc:ada\" cannot list");
        refusal(with_token("other")?.run("get --raw /api"), "You must be logged in");

        let log = space.kubectl.run("logs deploy/demo-api")?;
        let mut events: Vec<Value> = log.lines().filter_map(|line| serde_json::from_str(line).ok()).collect();
        // The API server's etcd client writes its warnings as JSON too.
        events.retain(|it| it["apiVersion"] == "audit.k8s.io/v1");
        let last = events.last().context("the audit log is empty")?;
        assert_eq!(last["user"]["groups"], json!(["oidc:dev", "oidc:ops", "system:authenticated"]));
        assert!(
            events.iter().all(|event| event["objectRef"]["resource"] == "deployments" && event["level"] == "Request"),
            "{events:#?}"
        );

        let issue = |ttl: &str| {
            let kubeconfig =
                space.berth("kubeconfig demo --user bo --group readers --group a --group b --ttl").arg(ttl).run()?;
            anyhow::Ok(tenant.kubectl.with_kubeconfig(space.file(ttl, &kubeconfig)?))
        };
        let (bo, brief) = (issue("1h")?, issue("1s")?);
        assert_eq!(
            bo.run("auth whoami --output=jsonpath={.status.userInfo.groups[*]}")?,
            "a b readers system:authenticated"
        );
        bo.run("get pods")?;
        refusal(bo.run("create configmap no"), "User \"bo\" cannot create");
        eventually(|| {
            let answer = brief.run("get --raw /api").err().context("the certificate has not expired")?;
            ensure!(answer.to_string().contains("You must be logged in"), answer);
            Ok(())
        })
    })
}
