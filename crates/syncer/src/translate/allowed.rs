//! All that a tenant's pods, Services and volumes may say. A field that a later Kubernetes adds is refused until it is here.

use berth_api::shared::{Level, SharedWorkers};
use berth_plan::objects::{items, text};
use serde_json::Value;

use super::filter::Rule::{self, Among, Copy, Drop, List, Object};
use super::{Refusal, certificates, pod};

/// Those of the `baseline` level, but for NET_RAW, with which a pod can take its neighbours' traffic on many networks.
const CAPABILITIES: &[&str] = &[
    "AUDIT_WRITE",
    "CHOWN",
    "DAC_OVERRIDE",
    "FOWNER",
    "FSETID",
    "KILL",
    "MKNOD",
    "NET_BIND_SERVICE",
    "SETFCAP",
    "SETGID",
    "SETPCAP",
    "SETUID",
    "SYS_CHROOT",
];
/// Those of the `baseline` level.
const SYSCTLS: &[&str] = &[
    "kernel.shm_rmid_forced",
    "kernel/shm_rmid_forced",
    "net.ipv4.ip_local_port_range",
    "net.ipv4.ip_local_reserved_ports",
    "net.ipv4.ip_unprivileged_port_start",
    "net.ipv4.ping_group_range",
    "net.ipv4.tcp_fin_timeout",
    "net.ipv4.tcp_keepalive_intvl",
    "net.ipv4.tcp_keepalive_probes",
    "net.ipv4.tcp_keepalive_time",
    "net.ipv4.tcp_rmem",
    "net.ipv4.tcp_syncookies",
    "net.ipv4.tcp_wmem",
];

const PROFILE: Rule = Object(&[("type", Among(&["RuntimeDefault"]))]);
/// The runtime gives each pod a level of its own, and a chosen one could be a neighbour's.
const SELINUX: Rule = Object(&[("level", Drop)]);
/// With a `host`, the management node would dial it.
const ACTION: Rule = Object(&[
    ("exec grpc sleep", Copy),
    ("httpGet", Object(&[("path port scheme httpHeaders", Copy)])),
    ("tcpSocket", Object(&[("port", Copy)])),
    ("initialDelaySeconds timeoutSeconds periodSeconds successThreshold failureThreshold", Copy),
    ("terminationGracePeriodSeconds", Copy),
]);
const REFERENCE: Rule = Object(&[("name key optional items", Copy)]);
const FIELD: Rule = Object(&[("apiVersion fieldPath", Copy)]);
const DOWNWARD: Rule = List(&Object(&[("path mode resourceFieldRef", Copy), ("fieldRef", FIELD)]));

const CONTAINER: Rule = Object(&[
    ("name image command args workingDir stdin stdinOnce tty targetContainerName", Copy),
    ("resizePolicy restartPolicy restartPolicyRules terminationMessagePath terminationMessagePolicy", Copy),
    ("imagePullPolicy", Drop),
    ("ports", List(&Object(&[("name containerPort protocol", Copy)]))),
    ("resources", Object(&[("limits requests", Copy)])),
    ("envFrom", List(&Object(&[("prefix", Copy), ("configMapRef secretRef", REFERENCE)]))),
    (
        "env",
        List(&Object(&[
            ("name value", Copy),
            (
                "valueFrom",
                Object(&[
                    ("resourceFieldRef fileKeyRef", Copy),
                    ("fieldRef", FIELD),
                    ("configMapKeyRef secretKeyRef", REFERENCE),
                ]),
            ),
        ])),
    ),
    (
        "volumeMounts",
        List(&Object(&[
            ("name mountPath readOnly recursiveReadOnly subPath subPathExpr", Copy),
            ("mountPropagation", Among(&["None", "HostToContainer"])),
        ])),
    ),
    ("livenessProbe readinessProbe startupProbe", ACTION),
    ("lifecycle", Object(&[("postStart preStop", ACTION), ("stopSignal", Copy)])),
    (
        "securityContext",
        Object(&[
            ("runAsUser runAsGroup runAsNonRoot readOnlyRootFilesystem allowPrivilegeEscalation", Copy),
            ("capabilities", Object(&[("drop", List(&Copy)), ("add", List(&Among(CAPABILITIES)))])),
            ("seccompProfile appArmorProfile", PROFILE),
            ("seLinuxOptions", SELINUX),
            ("procMount", Among(&["Default"])),
            ("windowsOptions", Drop),
        ]),
    ),
]);

const VOLUME: Rule = Object(&[
    ("name", Copy),
    ("emptyDir", Object(&[("sizeLimit", Copy), ("medium", Among(&["Memory"]))])),
    ("configMap secret", Object(&[("name secretName optional items defaultMode", Copy)])),
    ("downwardAPI", Object(&[("defaultMode", Copy), ("items", DOWNWARD)])),
    (
        "projected",
        Object(&[
            ("defaultMode", Copy),
            (
                "sources",
                List(&Object(&[
                    ("configMap secret", REFERENCE),
                    ("downwardAPI", Object(&[("items", DOWNWARD)])),
                    ("clusterTrustBundle", Object(&[("name signerName labelSelector optional path", Copy)])),
                    (
                        "podCertificate",
                        Object(&[
                            ("signerName keyType maxExpirationSeconds userAnnotations", Copy),
                            ("credentialBundlePath keyPath certificateChainPath", Copy),
                        ]),
                    ),
                    ("serviceAccountToken", Object(&[("audience expirationSeconds path", Copy)])),
                ])),
            ),
        ]),
    ),
    ("persistentVolumeClaim", Object(&[("claimName readOnly", Copy)])),
    ("ephemeral", Object(&[("volumeClaimTemplate", Object(&[("metadata", Drop), ("spec", CLAIM)]))])),
    ("image", Object(&[("reference", Copy), ("pullPolicy", Drop)])),
]);

const POD: Rule = Object(&[
    ("containers initContainers ephemeralContainers", List(&CONTAINER)),
    ("volumes", List(&VOLUME)),
    ("restartPolicy activeDeadlineSeconds shareProcessNamespace hostUsers hostnameOverride os", Copy),
    ("imagePullSecrets", List(&REFERENCE)),
    ("hostAliases", List(&Object(&[("ip hostnames", Copy)]))),
    ("terminationGracePeriodSeconds enableServiceLinks runtimeClassName", Drop),
    ("dnsPolicy dnsConfig hostname subdomain setHostnameAsFQDN", Drop),
    ("serviceAccount serviceAccountName automountServiceAccountToken readinessGates", Drop),
    // The tenant's own scheduler has used these. In the management cluster, the pool's settings hold.
    ("nodeName nodeSelector affinity tolerations topologySpreadConstraints schedulerName schedulingGates", Drop),
    ("priority priorityClassName preemptionPolicy overhead workloadRef schedulingGroup", Drop),
    (
        "securityContext",
        Object(&[
            (
                "runAsUser runAsGroup runAsNonRoot fsGroup fsGroupChangePolicy supplementalGroups supplementalGroupsPolicy",
                Copy,
            ),
            ("sysctls", List(&Object(&[("name", Among(SYSCTLS)), ("value", Copy)]))),
            ("seccompProfile appArmorProfile", PROFILE),
            ("seLinuxOptions", SELINUX),
            ("seLinuxChangePolicy windowsOptions", Drop),
        ]),
    ),
]);

const SERVICE: Rule = Object(&[
    ("publishNotReadyAddresses sessionAffinity sessionAffinityConfig trafficDistribution", Copy),
    ("ports", List(&Object(&[("name port targetPort protocol appProtocol", Copy), ("nodePort", Drop)]))),
    ("internalTrafficPolicy", Among(&["Cluster"])),
    ("ipFamilyPolicy", Among(&["SingleStack", "PreferDualStack"])),
    ("type selector externalName clusterIP clusterIPs ipFamilies", Drop),
    // The syncer serves node ports itself, and the operator load balancers.
    (
        "externalTrafficPolicy healthCheckNodePort allocateLoadBalancerNodePorts loadBalancerClass loadBalancerSourceRanges",
        Drop,
    ),
]);

const CLAIM: Rule = Object(&[
    ("accessModes resources storageClassName volumeName selector volumeAttributesClassName", Drop),
    ("volumeMode", Among(&["Filesystem"])),
]);

/// A pod can use only those that the syncer has made. The others would need a path or a driver of a management node.
const PERSISTENT_VOLUME: Rule = Object(&[(
    "accessModes capacity claimRef csi mountOptions nodeAffinity persistentVolumeReclaimPolicy storageClassName volumeMode \
     volumeAttributesClassName",
    Drop,
)]);

/// `spec` is a pod's or a template's, at `path`. Returns what is allowed of it in any pool.
pub(super) fn pod_fields(spec: &Value, path: &str) -> Result<Value, Refusal> {
    let kept = POD.apply(spec, path)?;
    let is_claim =
        |mount: &Value| items(&kept["volumes"]).iter().any(|it| it["name"] == mount["name"] && pod::is_claim(it));
    if items(&kept["ephemeralContainers"]).iter().flat_map(|it| items(&it["volumeMounts"])).any(is_claim) {
        return Err(Refusal::new(
            format!("{path}.ephemeralContainers[].volumeMounts"),
            "cannot have a claim on shared workers",
        ));
    }
    if certificates::projections(&kept).count() > certificates::MOST_FOR_A_POD {
        let why = format!("can project at most {} certificates on shared workers", certificates::MOST_FOR_A_POD);
        return Err(Refusal::new(format!("{path}.volumes"), why));
    }
    if kept.is_object() { Ok(kept) } else { Err(Refusal::new(path, "is missing")) }
}

/// Also checks it against the pool's settings.
pub fn pod(spec: &Value, path: &str, workers: &SharedWorkers) -> Result<Value, Refusal> {
    let (kept, class) = (pod_fields(spec, path)?, spec["runtimeClassName"].as_str());
    if class.is_some() && class != workers.runtime_class_name.as_deref() {
        return Err(Refusal::new(format!("{path}.runtimeClassName"), "can only be that of the pool on shared workers"));
    }
    for list in pod::CONTAINER_LISTS.into_iter().filter(|_| workers.pod_security == Level::Restricted) {
        for (index, container) in items(&kept[list]).iter().enumerate() {
            if let Some((field, why)) = restricted(&container["securityContext"], &kept["securityContext"]) {
                let why = format!("{why}, since these shared workers are Restricted");
                return Err(Refusal::new(format!("{path}.{list}[{index}].securityContext.{field}"), why));
            }
        }
    }
    Ok(kept)
}

/// The first rule of the `restricted` level that a container breaks.
fn restricted(own: &Value, of_pod: &Value) -> Option<(&'static str, &'static str)> {
    let either = |field: &str| if own[field].is_null() { &of_pod[field] } else { &own[field] };
    let capabilities = |list: &str| items(&own["capabilities"][list]).iter().map(text);
    let rules = [
        (own["allowPrivilegeEscalation"] == false, "allowPrivilegeEscalation", "must be false"),
        (capabilities("drop").any(|it| it == "ALL"), "capabilities.drop", "must have ALL"),
        (capabilities("add").all(|it| it == "NET_BIND_SERVICE"), "capabilities.add", "may have only NET_BIND_SERVICE"),
        (
            either("runAsNonRoot") == true && of_pod["runAsNonRoot"] != false,
            "runAsNonRoot",
            "must be true, here or for the pod",
        ),
        (own["runAsUser"] != 0 && of_pod["runAsUser"] != 0, "runAsUser", "must not be 0, here or for the pod"),
    ];
    rules.into_iter().find(|(is_kept, ..)| !is_kept).map(|(_, field, why)| (field, why))
}

pub fn service(spec: &Value) -> Result<Value, Refusal> {
    let is_open_to_sctp = |port: &Value| port["protocol"] == "SCTP" && port["nodePort"].is_number();
    if items(&spec["ports"]).iter().any(is_open_to_sctp) {
        return Err(Refusal::new("spec.ports[].nodePort", "cannot be for SCTP on shared workers"));
    }
    SERVICE.apply(spec, "spec")
}

/// Checks an object of any kind, but for the addresses of endpoints.
pub fn check(object: &Value, workers: &SharedWorkers) -> Result<(), Refusal> {
    let spec = &object["spec"];
    for (index, template) in items(&spec["volumeClaimTemplates"]).iter().enumerate() {
        CLAIM.apply(&template["spec"], &format!("spec.volumeClaimTemplates[{index}].spec"))?;
    }
    let checked = match text(&object["kind"]) {
        "Pod" => pod(spec, "spec", workers),
        "CronJob" => {
            pod(&spec["jobTemplate"]["spec"]["template"]["spec"], "spec.jobTemplate.spec.template.spec", workers)
        }
        "Service" => service(spec),
        "PersistentVolumeClaim" => CLAIM.apply(spec, "spec"),
        "PersistentVolume" => PERSISTENT_VOLUME.apply(spec, "spec"),
        _ if spec["template"].is_object() => pod(&spec["template"]["spec"], "spec.template.spec", workers),
        _ => return Ok(()),
    };
    checked.map(drop)
}
