//! Merges pages in Prometheus's text format. Programs share many families, and a page may describe each only once.

use std::collections::BTreeMap;
use std::fmt::Write;

const UP: &str = "# HELP berth_component_up Whether this part of the control plane answered the scrape.\n\
    # TYPE berth_component_up gauge\nberth_component_up";

#[derive(Default)]
pub struct Page(BTreeMap<String, Family>);

#[derive(Default)]
struct Family {
    help: Option<String>,
    kind: Option<String>,
    samples: String,
}

impl Page {
    /// Adds `labels` to each sample of `text`, which is `None` for a source that did not answer.
    pub fn add<'a>(&mut self, labels: impl Iterator<Item = (&'a String, &'a String)>, text: Option<&str>) {
        let escaped = |value: &str| value.replace('\\', "\\\\").replace('"', "\\\"").replace('\n', "\\n");
        let labels: Vec<_> = labels.map(|(name, value)| format!("{name}=\"{}\"", escaped(value))).collect();
        let (labels, up) = (labels.join(","), format!("{UP} {}", u8::from(text.is_some())));
        let mut described = "";
        for line in up.lines().chain(text.unwrap_or_default().lines()).map(str::trim_start) {
            if let Some(comment) = line.strip_prefix('#') {
                let mut words = comment.trim_start().splitn(3, ' ');
                let (Some(what @ ("HELP" | "TYPE")), Some(name)) = (words.next(), words.next()) else { continue };
                described = name;
                let family = self.family(name);
                let slot = if what == "HELP" { &mut family.help } else { &mut family.kind };
                slot.get_or_insert_with(|| words.next().unwrap_or_default().to_owned());
            } else if let Some((name, rest)) = line.find(['{', ' ']).map(|end| line.split_at(end)) {
                let is_described = matches!(name.strip_prefix(described), Some("" | "_bucket" | "_sum" | "_count"));
                let samples = &mut self.family(if is_described { described } else { name }).samples;
                let _ = match rest.strip_prefix('{') {
                    Some(own) if own.starts_with('}') => writeln!(samples, "{name}{{{labels}{own}"),
                    Some(own) => writeln!(samples, "{name}{{{labels},{own}"),
                    None => writeln!(samples, "{name}{{{labels}}}{rest}"),
                };
            }
        }
    }

    pub fn into_text(mut self) -> String {
        // OpenMetrics describes a counter without the suffix that its samples have.
        let is_bare = |(_, family): &(&String, &Family)| family.samples.is_empty();
        for name in self.0.iter().filter(is_bare).map(|(name, _)| name.clone()).collect::<Vec<_>>() {
            if let (Some(bare), Some(total)) = (self.0.remove(&name), self.0.get_mut(&format!("{name}_total")))
                && total.kind.is_none()
            {
                (total.help, total.kind) = (bare.help, bare.kind);
            }
        }
        let mut text = String::new();
        for (name, Family { help, kind, samples }) in self.0 {
            for (what, value) in [("HELP", help), ("TYPE", kind)] {
                text.extend(value.map(|value| format!("# {what} {name} {value}\n")));
            }
            text.push_str(&samples);
        }
        text
    }

    fn family(&mut self, name: &str) -> &mut Family {
        self.0.entry(name.to_owned()).or_default()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn merge(sources: &[(&str, Option<&str>)]) -> String {
        let mut page = Page::default();
        for (name, text) in sources {
            page.add([(&"from".to_owned(), &(*name).to_owned())].into_iter(), *text);
        }
        page.into_text()
    }

    #[test]
    fn each_family_stands_once_with_all_its_samples() {
        let go = "# HELP wait How long.\n# TYPE wait histogram\nwait_bucket{le=\"+Inf\"} 1\nwait_count 1\nloose{} 2\n";
        let own = "# HELP dials Dials.\n# TYPE dials counter\ndials_total{to=\"a b\"} 3\n# EOF\n";
        let expected = r#"# HELP berth_component_up Whether this part of the control plane answered the scrape.
# TYPE berth_component_up gauge
berth_component_up{from="a"} 1
berth_component_up{from="b\""} 1
berth_component_up{from="c"} 1
berth_component_up{from="d"} 0
# HELP dials_total Dials.
# TYPE dials_total counter
dials_total{from="c",to="a b"} 3
loose{from="a"} 2
loose{from="b\""} 2
# HELP wait How long.
# TYPE wait histogram
wait_bucket{from="a",le="+Inf"} 1
wait_count{from="a"} 1
wait_bucket{from="b\"",le="+Inf"} 1
wait_count{from="b\""} 1
"#;
        assert_eq!(merge(&[("a", Some(go)), ("b\"", Some(go)), ("c", Some(own)), ("d", None)]), expected);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn no_sample_is_without_the_labels(text in "((# (HELP|TYPE) )?[ab_{}é #\"]{0,8}\n){0,8}") {
            let merged = merge(&[("x", Some(&text))]);
            prop_assert!(merged.lines().all(|line| line.starts_with('#') || line.contains("{from=\"x\"")), "{merged}");
        }
    }
}
