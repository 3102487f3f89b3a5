//! Paths below a spec, such as `addons.charts[].repository`, in which `[]` marks a list. Planners follow them here, and
//! admission policies by the CEL from here.

use berth_api::tenant::MOST_EXTRA_CONTAINERS;
use serde_json::Value;

use crate::objects::items;

/// All values at `path`, with a null for each that is not set.
pub fn values<'a>(spec: &'a Value, path: &str) -> Vec<&'a Value> {
    path.split('.').fold(vec![spec], |holders, field| match field.strip_suffix("[]") {
        Some(list) => holders.into_iter().flat_map(|holder| items(&holder[list])).collect(),
        None => holders.into_iter().map(|holder| &holder[field]).collect(),
    })
}

/// Wherever in a spec they are.
pub fn config_maps_named_by(spec: &Value) -> Vec<&str> {
    let own = [&spec["configMap"], &spec["configMapKeyRef"]["name"]].into_iter().filter_map(Value::as_str);
    let below = spec.as_object().into_iter().flat_map(|fields| fields.values()).chain(items(spec));
    own.chain(below.flat_map(config_maps_named_by)).collect()
}

pub fn optional(root: &str, path: &str) -> String {
    format!("{root}.?{}", path.replace('.', ".?"))
}

/// The CEL for the list of the values that are set.
pub fn cel(root: &str, path: &str) -> String {
    let Some((list, within)) = path.split_once("[]") else {
        return format!("{}.optMap(it, [it]).orValue([])", optional(root, path));
    };
    let items = format!("{}.orValue([])", optional(root, list));
    match within.strip_prefix('.') {
        // Kubernetes 1.33 cannot flatten lists. Only extra containers have one within another.
        Some(field) if field.contains("[]") => {
            let of = |index| format!("(size({items}) > {index} ? {} : [])", cel(&format!("{items}[{index}]"), field));
            (0..MOST_EXTRA_CONTAINERS).map(of).collect::<Vec<_>>().join(" + ")
        }
        Some(field) => format!("{items}.map(it, {}.hasValue(), it.{field})", optional("it", field)),
        None => items,
    }
}

/// The CEL for the tenant's `spec`, or for its `workers`, in an object that is one or has a template of one.
pub fn part_of(object: &str, part: &str) -> String {
    let spec = format!("dyn({object}.?spec.orValue({{}}))");
    format!("dyn(has({spec}.template) ? {spec}.template.?{part}.orValue({{}}) : {spec})")
}
