//! One measurement, its baseline and its target.

use serde_json::{Value, json};

/// For the ratio of Berth's median to the baseline's.
#[derive(Clone, Copy)]
pub enum Target {
    AtMost(f64),
    AtLeast(f64),
}

#[derive(Clone)]
pub struct Figure {
    pub name: &'static str,
    pub unit: &'static str,
    pub berth: Vec<f64>,
    pub baseline_name: &'static str,
    pub baseline: Vec<f64>,
    pub target: Target,
}

impl Figure {
    pub fn at_most(
        (name, unit, ratio): (&'static str, &'static str, f64),
        berth: Vec<f64>,
        baseline_name: &'static str,
        baseline: Vec<f64>,
    ) -> Self {
        Self { name, unit, berth, baseline_name, baseline, target: Target::AtMost(ratio) }
    }

    /// With no samples yet.
    pub fn new(baseline_name: &'static str, (name, unit, target): (&'static str, &'static str, Target)) -> Self {
        Self { name, unit, berth: Vec::new(), baseline_name, baseline: Vec::new(), target }
    }

    pub fn add(&mut self, berth: f64, baseline: f64) {
        self.berth.push(berth);
        self.baseline.push(baseline);
    }

    fn ratio(&self) -> f64 {
        median(&self.berth) / median(&self.baseline)
    }

    fn verdict(&self) -> (String, bool) {
        match self.target {
            Target::AtMost(limit) => (format!("at most {limit}"), self.ratio() <= limit),
            Target::AtLeast(limit) => (format!("at least {limit}"), self.ratio() >= limit),
        }
    }
}

pub fn table(figures: &[Figure]) -> String {
    let header = "| Figure | Berth | Baseline | Ratio | Target |\n|---|---|---|---|---|".to_owned();
    let rows = figures.iter().map(|figure| {
        let Figure { name, unit, berth, baseline_name, baseline, .. } = figure;
        let summary = |samples: &[f64]| {
            let (least, most) =
                samples.iter().fold((f64::NAN, f64::NAN), |(least, most), it| (least.min(*it), most.max(*it)));
            format!("{:.2} {unit} ({least:.2} to {most:.2})", median(samples))
        };
        let ((target, met), ratio) = (figure.verdict(), figure.ratio());
        let met = if met { "met" } else { "MISSED" };
        format!(
            "| {name} | {} | {baseline_name}: {} | {ratio:.2} | {target}: {met} |",
            summary(berth),
            summary(baseline)
        )
    });
    [header].into_iter().chain(rows).collect::<Vec<_>>().join("\n")
}

pub fn json(figures: &[Figure]) -> String {
    let figures = figures.iter().map(|figure| {
        let (target, met) = figure.verdict();
        json!({
            "name": figure.name,
            "unit": figure.unit,
            "berth": { "median": median(&figure.berth), "samples": figure.berth },
            "baseline": { "name": figure.baseline_name, "median": median(&figure.baseline), "samples": figure.baseline },
            "ratio": figure.ratio(),
            "target": target,
            "met": met,
        })
    });
    format!("{:#}", figures.collect::<Value>())
}

pub fn median(samples: &[f64]) -> f64 {
    let mut sorted = samples.to_vec();
    sorted.sort_by(f64::total_cmp);
    let middle = [sorted.len().saturating_sub(1) / 2, sorted.len() / 2];
    middle.map(|index| sorted.get(index).copied().unwrap_or(f64::NAN)).iter().sum::<f64>() / 2.0
}
