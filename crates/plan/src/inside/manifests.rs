//! The user's own YAML, read as people save it. One bad document does not hide the others.

use std::fmt;

use berth_api::names::Name;
use k8s_openapi::api::core::v1::ConfigMap;
use serde_json::{Value, json};

use super::SYSTEM;
use crate::objects::{HasFiles, Key, Kind, Object, Set, items, kind, text};
use crate::render::secret::decode;
use crate::verdict::shorten;

const MOST_OBJECTS: usize = 2000;
const MOST_FAULTS_SHOWN: usize = 5;
/// So that all which are shown fit in a condition.
const LONGEST_FAULT: usize = 390;
const APPLIED_LIST_FILE: &str = "objects.json";

/// Its members can be of any kind, so they are listed in a ConfigMap and not searched for.
pub fn set() -> Set {
    Set::new("manifests", &Name::new("berth"), &[])
}

pub fn applied_list_key() -> Key {
    Key::new(kind::CONFIG_MAP, SYSTEM, "berth-manifests")
}

pub fn applied_list(keys: &[Key]) -> Object {
    Object::verbatim(applied_list_key(), json!({ "data": { APPLIED_LIST_FILE: json!(keys).to_string() } }))
}

pub fn read_applied_list(found: &ConfigMap) -> Vec<Key> {
    let mut keys: Vec<Key> =
        serde_json::from_str(&found.file(APPLIED_LIST_FILE).unwrap_or_default()).unwrap_or_default();
    keys.truncate(2 * MOST_OBJECTS);
    keys
}

/// As many of `all` as a condition has room for.
pub fn first_few(all: Vec<String>, separator: &str) -> String {
    let hidden = all.len().saturating_sub(MOST_FAULTS_SHOWN);
    let shown = all.into_iter().take(MOST_FAULTS_SHOWN).map(|it| shorten(it, LONGEST_FAULT));
    shown.chain((hidden > 0).then(|| format!("and {hidden} more"))).collect::<Vec<_>>().join(separator)
}

/// Where a document is.
#[derive(Clone, Debug, PartialEq)]
pub struct Position {
    file: String,
    document: usize,
    line: usize,
    /// Whether its text must stay out of messages.
    pub is_secret: bool,
}

impl fmt::Display for Position {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}, document {} at line {}", self.file, self.document, self.line)
    }
}

/// One object, whose kind the tenant may or may not have.
pub struct Document {
    pub position: Position,
    body: Value,
}

impl Document {
    pub fn api_version(&self) -> &str {
        text(&self.body["apiVersion"])
    }

    pub fn kind_name(&self) -> &str {
        text(&self.body["kind"])
    }

    /// Whether others may need it to exist first.
    pub fn is_foundation(&self) -> bool {
        matches!(self.kind_name(), "CustomResourceDefinition" | "Namespace")
    }

    pub fn to_object(&self, kind: Kind) -> Object {
        let mut body = self.body.clone();
        let namespace = body["metadata"]["namespace"].as_str().filter(|it| !it.is_empty()).unwrap_or("default");
        let key = Key::new(kind, namespace, text(&body["metadata"]["name"]));
        // What `kubectl get -o yaml` leaves in a file cannot be applied to another cluster.
        if body["metadata"]["uid"].is_string() {
            strip(&mut body["metadata"], &["ownerReferences"]);
            if key.kind == kind::SERVICE && body["spec"]["clusterIP"] != "None" {
                strip(&mut body["spec"], &["clusterIP", "clusterIPs"]);
            }
        }
        strip(&mut body, &["status"]);
        strip(
            &mut body["metadata"],
            &["namespace", "uid", "resourceVersion", "generation", "creationTimestamp", "managedFields"],
        );
        drop_placeholders(&mut body);
        Object::verbatim(key, body)
    }
}

fn strip(part: &mut Value, fields: &[&str]) {
    part.as_object_mut().into_iter().for_each(|part| part.retain(|field, _| !fields.contains(&&**field)));
}

/// Manifests leave these empty for a controller to fill in, and each apply would empty them again.
fn drop_placeholders(body: &mut Value) {
    let drop_empty = |holder: Option<&mut Value>, fields: &[&str]| {
        // The last is a line break, which Kubebuilder writes for a CA.
        let is_empty = |value: &Value| [json!([]), json!(""), json!("Cg==")].contains(value);
        if let Some(Value::Object(holder)) = holder {
            holder.retain(|field, value| !(fields.contains(&&**field) && is_empty(value)));
        }
    };
    match text(&body["kind"]) {
        "ClusterRole" if body["aggregationRule"].is_object() => strip(body, &["rules"]),
        "ServiceAccount" => drop_empty(Some(body), &["secrets", "imagePullSecrets"]),
        "PersistentVolumeClaim" => drop_empty(body.get_mut("spec"), &["volumeName"]),
        "APIService" => drop_empty(body.get_mut("spec"), &["caBundle"]),
        "CustomResourceDefinition" => {
            drop_empty(body.pointer_mut("/spec/conversion/webhook/clientConfig"), &["caBundle"]);
        }
        "MutatingWebhookConfiguration" | "ValidatingWebhookConfiguration" => {
            for webhook in body.get_mut("webhooks").and_then(Value::as_array_mut).into_iter().flatten() {
                drop_empty(webhook.get_mut("clientConfig"), &["caBundle"]);
                drop_empty(Some(webhook), &["rules"]);
            }
        }
        _ => {}
    }
}

#[derive(Default)]
pub struct Manifests {
    pub documents: Vec<Document>,
    /// What could not be read. It might have named any object, so nothing is pruned while there is some.
    pub faults: Vec<String>,
}

impl Manifests {
    /// Adds every key of a ConfigMap or a Secret.
    pub fn read(&mut self, source: &Key, found: Option<&Value>) {
        let Some(found) = found else { return self.faults.push(format!("{source} does not exist")) };
        for field in ["data", "binaryData"] {
            for (key, content) in found[field].as_object().into_iter().flatten() {
                let is_plain = source.kind == kind::CONFIG_MAP && field == "data";
                let bytes = if is_plain { text(content).into() } else { decode(content).unwrap_or_default() };
                let file = format!("{} {}, key {key}", source.kind.name, source.name);
                // It honours a byte order mark, such as that of the UTF-16 which PowerShell writes.
                match encoding_rs::UTF_8.decode(&bytes) {
                    (content, _, false) => self.read_file(&file, &content, source.kind == kind::SECRET),
                    _ => self.faults.push(format!("{file}: it is not text: save it as UTF-8")),
                }
            }
        }
    }

    fn read_file(&mut self, file: &str, content: &str, is_secret: bool) {
        for (index, (line, document)) in split(content).into_iter().enumerate() {
            let position = Position { file: file.to_owned(), document: index + 1, line, is_secret };
            match parse(&document) {
                Ok(body) => self.add(&position, body),
                // The parser's words may quote the text.
                Err(_) if is_secret => self.faults.push(format!("{position}: it is not valid YAML")),
                Err(error) if self.faults.len() < MOST_FAULTS_SHOWN => {
                    // In its place in the file, so that the parser counts lines as an editor does.
                    let error = parse(&format!("{}{document}", "\n".repeat(line - 1))).err().unwrap_or(error);
                    self.faults.push(format!("{position}: {error}"));
                }
                Err(_) => self.faults.push(format!("{position}: it is not valid YAML")),
            }
        }
    }

    fn add(&mut self, position: &Position, body: Value) {
        if body.is_null() {
            return;
        }
        if text(&body["kind"]).ends_with("List") && (body["kind"] == "List" || body["items"].is_array()) {
            return items(&body["items"]).iter().for_each(|item| self.add(position, item.clone()));
        }
        let needed = [
            ("apiVersion", &body["apiVersion"]),
            ("kind", &body["kind"]),
            ("metadata.name", &body["metadata"]["name"]),
        ];
        if let Some((field, _)) = needed.iter().find(|(_, value)| text(value).is_empty()) {
            self.faults.push(format!("{position}: it has no {field}"));
        } else if self.documents.len() < MOST_OBJECTS {
            self.documents.push(Document { position: position.clone(), body });
        } else {
            self.faults.push(format!("{position}: there are more than {MOST_OBJECTS} objects"));
        }
    }
}

/// As kubectl reads it.
fn parse(document: &str) -> Result<Value, String> {
    let options = serde_saphyr::options! {
        with_snippet: false,
        legacy_octal_numbers: true,
        duplicate_keys: serde_saphyr::DuplicateKeyPolicy::LastWins,
    };
    serde_saphyr::from_str_with_options(document, options).map_err(|error| error.to_string())
}

/// Each document that holds more than comments, with the number of its first such line.
fn split(content: &str) -> Vec<(usize, String)> {
    let mut documents = Vec::new();
    let mut open: Option<(usize, String)> = None;
    for (index, line) in content.replace("\r\n", "\n").split_terminator(['\n', '\r']).enumerate() {
        let mut line = line.strip_prefix('\u{feff}').unwrap_or(line);
        let after_marker = line.strip_prefix("---").or_else(|| line.strip_prefix("..."));
        if let Some(rest) = after_marker.filter(|rest| rest.is_empty() || rest.starts_with([' ', '\t'])) {
            documents.extend(open.take());
            line = rest.trim_start();
        }
        let is_preamble = line.trim().is_empty() || line.trim_start().starts_with('#') || line.starts_with('%');
        if open.is_some() || !is_preamble {
            open.get_or_insert((index + 1, String::new())).1.extend([line, "\n"]);
        }
    }
    documents.extend(open);
    documents
}

#[cfg(test)]
mod tests {
    use base64::Engine;
    use base64::engine::general_purpose::STANDARD;
    use berth_api::Reason;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::objects::{drift, merged};

    fn read(content: &str) -> Manifests {
        let mut manifests = Manifests::default();
        manifests.read(&Key::new(kind::CONFIG_MAP, "n", "m"), Some(&json!({ "data": { "f": content } })));
        manifests
    }

    fn read_bytes(bytes: &[u8]) -> Manifests {
        let (mut manifests, source) = (Manifests::default(), json!({ "binaryData": { "f": STANDARD.encode(bytes) } }));
        manifests.read(&Key::new(kind::CONFIG_MAP, "n", "m"), Some(&source));
        manifests
    }

    fn names(manifests: &Manifests) -> Vec<&str> {
        manifests.documents.iter().map(|document| text(&document.body["metadata"]["name"])).collect()
    }

    fn document(name: &str) -> String {
        format!("apiVersion: v1\nkind: ConfigMap\nmetadata:\n  name: {name}\n")
    }

    #[test]
    fn reads_files_as_people_save_them() {
        let list =
            r#"{"apiVersion":"v1","kind":"List","items":[{"apiVersion":"v1","kind":"A","metadata":{"name":"c"}}]}"#;
        let file = format!("\u{feff}---\n# one\n{}--- # two\n\n---\n{}...\n--- {list}", document("a"), document("b"));
        for line_end in ["\n", "\r\n", "\r"] {
            let manifests = read(&file.replace('\n', line_end));
            assert_eq!((names(&manifests), &manifests.faults), (vec!["a", "b", "c"], &vec![]));
        }

        let file = format!("\u{feff}{}", document("é"));
        for unit in [u16::to_le_bytes, u16::to_be_bytes] {
            assert_eq!(names(&read_bytes(&file.encode_utf16().flat_map(unit).collect::<Vec<_>>())), ["é"]);
        }
        assert_eq!(read_bytes(b"name: \xe9").faults, ["ConfigMap m, key f: it is not text: save it as UTF-8"]);
    }

    #[test]
    fn of_a_key_that_is_given_twice_the_last_counts() {
        let manifests = read(&format!("{}  labels:\n    app: one\n    app: two\ndata:\n  80: web\n", document("a")));
        assert_eq!(manifests.faults, [""; 0]);
        assert_eq!(manifests.documents[0].body["metadata"]["labels"], json!({ "app": "two" }));
        assert_eq!(manifests.documents[0].body["data"], json!({ "80": "web" }));
    }

    #[test]
    fn what_a_controller_fills_in_is_no_drift() {
        let hook = |bundle| json!({ "webhooks": [{ "name": "h", "clientConfig": { "caBundle": bundle } }] });
        let rules = json!({ "rules": [{ "verbs": ["get"] }] });
        for (kind, written, filled, is_current) in [
            ("ClusterRole", json!({ "aggregationRule": {}, "rules": [] }), rules.clone(), true),
            ("ClusterRole", json!({ "rules": [] }), rules, false),
            ("ServiceAccount", json!({ "secrets": [] }), json!({ "secrets": [{ "name": "s" }] }), true),
            ("APIService", json!({ "spec": { "caBundle": "" } }), json!({ "spec": { "caBundle": "Q0E=" } }), true),
            ("MutatingWebhookConfiguration", hook("Cg=="), hook("Q0E="), true),
            ("MutatingWebhookConfiguration", hook("T3du"), hook("Q0E="), false),
        ] {
            let file = merged(json!({ "apiVersion": "v1", "kind": kind, "metadata": { "name": "a" } }), written);
            let wanted = read(&file.to_string()).documents[0].to_object(kind::CLUSTER_ROLE).body;
            assert_eq!(drift::is_current(&wanted, &merged(wanted.clone(), filled)), is_current, "{file}");
        }
    }

    #[test]
    fn reads_scalars_as_kubectl_does() {
        let manifests = read(&format!("{}mode: 0644\ntext: |\n  ---\n  # kept\n", document("a")));
        assert_eq!(manifests.documents[0].body["mode"], 0o644);
        assert_eq!(manifests.documents[0].body["text"], "---\n# kept\n");
    }

    #[test]
    fn a_bad_document_is_named_and_hides_no_other() {
        let manifests = read(&format!("{}---\nkind: [\n---\nkind: Pod\n---\n{}", document("a"), document("b")));
        assert_eq!(names(&manifests), ["a", "b"]);
        assert!(manifests.faults[0].starts_with("ConfigMap m, key f, document 2 at line 6: "));
        assert_eq!(manifests.faults[1], "ConfigMap m, key f, document 3 at line 8: it has no apiVersion");
    }

    #[test]
    fn long_faults_keep_their_ends_and_hide_no_other() {
        let fault = |number| format!("document {number}: Invalid value: {}: reason {number}", "é".repeat(3000));
        let message =
            crate::verdict::Cause::new(Reason::BadDocument, first_few((1..=7).map(fault).collect(), "; ")).message;
        for number in 1..=5 {
            assert!(message.contains(&format!("document {number}")) && message.contains(&format!("reason {number}")));
        }
        assert!(message.ends_with("; and 2 more"), "{message}");
    }

    #[test]
    fn the_first_object_past_the_limit_is_named() {
        let manifests = read(&vec![document("a"); 2001].join("---\n"));
        assert_eq!(manifests.documents.len(), 2000);
        assert_eq!(
            manifests.faults,
            ["ConfigMap m, key f, document 2001 at line 10001: there are more than 2000 objects"]
        );
    }

    #[test]
    fn the_parser_counts_lines_from_the_top_of_the_file() {
        let manifests = read(&format!("{}---\nkind: Pod\nmetadata:\n\tname: b\n", document("a")));
        assert!(manifests.faults[0].contains("at line 8, column"), "{:?}", manifests.faults);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn no_neighbour_disturbs_a_sound_document(noise in "[-a-z:\\[\\]{}\"'&*|># \r\n.]{0,80}") {
            let manifests = read(&format!("{noise}\n---\n{}---\n{noise}", document("sound")));
            prop_assert_eq!(names(&manifests), ["sound"]);
        }
    }

    #[test]
    fn an_exported_service_loses_what_belongs_to_its_old_cluster() {
        let applied = |metadata: Value, ip: &str| {
            let service =
                json!({ "apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": { "clusterIP": ip } });
            let mut read = Manifests::default();
            read.read(&Key::new(kind::CONFIG_MAP, "n", "m"), Some(&json!({ "data": { "file": service.to_string() } })));
            let body = read.documents[0].to_object(kind::SERVICE).body;
            json!([body["spec"]["clusterIP"], body["metadata"]["ownerReferences"]])
        };
        let exported = json!({ "name": "s", "uid": "1", "ownerReferences": [{ "uid": "2" }] });
        assert_eq!(applied(exported.clone(), "10.0.0.1"), json!([null, null]));
        assert_eq!(applied(exported, "None"), json!(["None", null]));
        assert_eq!(applied(json!({ "name": "s" }), "10.0.0.1"), json!(["10.0.0.1", null]));
    }
}
