//! A bar chart of the rows that have peers, as SVG.

use std::fmt::{self, Write};

use super::{Row, shown};

/// A row, and each contender's median.
pub type Measured = (&'static Row, Vec<(String, f64)>);

const COLUMNS: usize = 3;
const WIDTH: usize = 300;
const HEIGHT: usize = 155;
const LONGEST_BAR: f64 = 150.0;

pub fn draw(measured: &[Measured]) -> Result<String, fmt::Error> {
    let rows: Vec<_> =
        measured.iter().filter(|(_, bars)| bars.iter().any(|(name, _)| name == "nginx")).collect();
    let (width, height) = (COLUMNS * WIDTH + 15, rows.len().div_ceil(COLUMNS) * HEIGHT + 10);
    let mut svg = format!(
        "<svg xmlns='http://www.w3.org/2000/svg' viewBox='0 0 {width} {height}' font-family='sans-serif' \
         font-size='12'>\n<rect width='{width}' height='{height}' fill='white'/>\n"
    );
    for (place, (row, bars)) in rows.into_iter().enumerate() {
        writeln!(
            svg,
            "<g transform='translate({} {})'>",
            place % COLUMNS * WIDTH + 15,
            place / COLUMNS * HEIGHT
        )?;
        writeln!(svg, "<text y='25'><tspan font-weight='bold'>{}</tspan>, {}</text>", row.name, row.unit)?;
        let most = bars.iter().map(|&(_, figure)| figure).fold(0.0, f64::max);
        for ((name, figure), y) in bars.iter().zip((36..).step_by(22)) {
            let colour = match name.as_str() {
                "evalguard" => "#0969da",
                "unguarded" => "#d0d7de",
                _ => "#6e7781",
            };
            let (length, line) = (figure / most * LONGEST_BAR, y + 12);
            writeln!(
                svg,
                "<text y='{line}'>{name}</text><rect x='75' y='{y}' width='{length:.0}' height='16' fill='{colour}'/>\
                 <text x='{:.0}' y='{line}'>{}</text>",
                length + 80.0,
                shown(*figure)
            )?;
        }
        writeln!(svg, "</g>")?;
    }
    Ok(svg + "</svg>\n")
}
