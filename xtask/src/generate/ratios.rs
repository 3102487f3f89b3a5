//! The chart of docs/performance.md, drawn from that page's table so that each figure is written only once.

use std::fmt::Write;

const LEFT: f64 = 300.0;
/// The width of a bar that just meets its target.
const UNIT: f64 = 160.0;
const ROW: u16 = 22;

/// A figure's name, and how much of what its target allows it uses.
fn share(row: &str) -> Option<(&str, f64)> {
    let [_, name, _, _, ratio, target, _] = row.split('|').map(str::trim).collect::<Vec<_>>()[..] else { return None };
    let (ratio, (rule, _)) = (ratio.parse::<f64>().ok()?, target.split_once(':')?);
    let (sense, limit) = rule.rsplit_once(' ')?;
    let limit = limit.parse::<f64>().ok().filter(|limit| *limit > 0.0)?;
    Some((name, if sense.ends_with("most") { ratio / limit } else { limit / ratio }))
}

pub fn chart(page: &str) -> String {
    let (mut marks, mut top) = (String::new(), ROW + 8);
    for (name, share) in page.lines().filter_map(share) {
        let (name, width) = (name.replace('&', "&amp;").replace('<', "&lt;"), UNIT * share.min(2.0));
        let (colour, baseline) = (if share <= 1.0 { "#2a7f62" } else { "#c8553d" }, top + 12);
        let _ = writeln!(marks, r#"<text x="{}" y="{baseline}" text-anchor="end">{name}</text>"#, LEFT - 8.0);
        let _ = writeln!(marks, r#"<rect x="{LEFT}" y="{top}" width="{width:.0}" height="15" fill="{colour}"/>"#);
        let _ = writeln!(marks, r#"<text x="{}" y="{baseline}">{:.0}%</text>"#, LEFT + 2.0 * UNIT + 8.0, 100.0 * share);
        top += ROW;
    }
    let (target, width) = (LEFT + UNIT, LEFT + 2.0 * UNIT + 56.0);
    format!(
        r#"<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{top}" font-family="sans-serif" font-size="12">
<rect width="100%" height="100%" fill="white"/>
{marks}<line x1="{target}" x2="{target}" y1="{ROW}" y2="{top}" stroke="black"/>
<text x="{target}" y="16" text-anchor="middle">Target (shorter is better)</text>
</svg>
"#
    )
}
