//! The API reference.

use berth_plan::objects::{items, text};
use serde_json::Value;

use super::{header, row};

pub fn reference(crds: &[Value]) -> String {
    let mut lines = vec![
        "# API reference\n".to_owned(),
        "This page lists the fields of Berth's kinds, which are all in `berth.dev/v1alpha1`. `kubectl explain` shows the same, and also the inside of Kubernetes' own types. For example, run `kubectl explain tenantcluster.spec.storage`."
            .to_owned(),
    ];
    for crd in crds {
        let (spec, schema) = (&crd["spec"], &crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"]);
        let short = items(&spec["names"]["shortNames"]).first().map(|name| format!(" Short name: `{}`.", text(name)));
        lines.push(format!("\n## {}\n", text(&spec["names"]["kind"])));
        lines.push(format!(
            "{} Scope: {}.{}\n",
            text(&schema["description"]),
            text(&spec["scope"]),
            short.unwrap_or_default()
        ));
        lines.push(header(&["Field", "Type", "Meaning"]));
        describe("", &without_tenant_fields(schema, crds), &mut lines);
    }
    lines.join("\n") + "\n"
}

/// Several kinds hold a tenant's whole spec, which is listed only once.
fn without_tenant_fields(schema: &Value, crds: &[Value]) -> Value {
    let (tenant, mut schema) = (&crds[0]["spec"]["versions"][0]["schema"]["openAPIV3Schema"], schema.clone());
    let is_tenant = schema == *tenant;
    for place in ["/properties/spec/properties", "/properties/spec/properties/template/properties/spec/properties"] {
        let fields = schema.pointer_mut(place).and_then(Value::as_object_mut);
        if let Some(fields) = fields.filter(|fields| !is_tenant && fields.contains_key("controlPlane")) {
            fields.retain(|name, _| tenant["properties"]["spec"]["properties"].get(name).is_none());
        }
    }
    schema
}

fn describe(prefix: &str, schema: &Value, lines: &mut Vec<String>) {
    for (name, field) in schema["properties"].as_object().into_iter().flatten() {
        let mut meaning = text(&field["description"]).to_owned();
        if items(&schema["required"]).iter().any(|required| required == name) && !prefix.starts_with("status") {
            meaning.push_str(" Required.");
        }
        if let Some(default) = field.get("default").filter(|default| !default.is_object()) {
            meaning = format!("{meaning} Default: `{}`.", default.to_string().trim_matches('"'));
        }
        lines.push(row(&[&format!("`{prefix}{name}`"), &type_of(field), &meaning]));
        if !berth_api::UPSTREAM_FIELDS.contains(&name.as_str()) {
            let (inner, brackets) = field.get("items").map_or((field, ""), |item| (item, "[]"));
            describe(&format!("{prefix}{name}{brackets}."), inner, lines);
        }
    }
}

fn type_of(field: &Value) -> String {
    if let Some(choices) = field["enum"].as_array() {
        return choices
            .iter()
            .map(|choice| format!("`{}`", choice.to_string().trim_matches('"')))
            .collect::<Vec<_>>()
            .join(", ");
    }
    match (text(&field["type"]), field.get("additionalProperties")) {
        ("array", _) => format!("list of {}", type_of(&field["items"])),
        (_, Some(values)) => format!("map of {}", type_of(values)),
        ("", _) => "quantity".to_owned(),
        (other, _) => other.to_owned(),
    }
}
