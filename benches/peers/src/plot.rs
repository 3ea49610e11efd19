//! Latency against percentile, as an SVG file.

use std::path::Path;

use plotters::prelude::*;

use crate::Result;
use crate::measure::quantile;

/// The axis counts nines: 1 is p90, 2 is p99.
const NINES: f64 = 4.0;
const COLORS: [RGBColor; 2] = [RGBColor(0, 114, 178), RGBColor(213, 94, 0)];

/// Single timings of one operation, in seconds: ours, then a peer's, each with its name.
pub struct Panel {
    pub title: &'static str,
    pub curves: [(&'static str, Vec<f64>); 2],
}

pub fn draw(panels: &mut [Panel], file: &Path) -> Result {
    let page = SVGBackend::new(file, (480 * panels.len() as u32, 380)).into_drawing_area();
    page.fill(&WHITE)?;
    for (area, panel) in page.split_evenly((1, panels.len())).iter().zip(panels) {
        let mut chart = ChartBuilder::on(area)
            .caption(panel.title, ("sans-serif", 18))
            .margin(16)
            .margin_right(28)
            .x_label_area_size(30)
            .y_label_area_size(56)
            .build_cartesian_2d(0.0..NINES, (1e-8..1.0).log_scale())?;
        chart
            .configure_mesh()
            .max_light_lines(0)
            .x_labels(5)
            .label_style(("sans-serif", 15))
            .x_label_formatter(&|nines| {
                ["p0", "p90", "p99", "p99.9", "p99.99"][*nines as usize].into()
            })
            .y_label_formatter(&|seconds| crate::report::show_seconds(seconds * 1.000_001))
            .draw()?;
        for ((name, samples), color) in panel.curves.iter_mut().zip(COLORS) {
            // A curve ends where fewer than a few samples lie beyond it.
            let most = (samples.len() as f64 / 3.0).log10().min(NINES);
            let nines = (0..).map(|step| f64::from(step) / 20.0).take_while(|&it| it <= most);
            let points = nines.map(|it| (it, quantile(samples, 1.0 - 0.1_f64.powf(it))));
            let style = color.stroke_width(2);
            chart
                .draw_series(LineSeries::new(points, style))?
                .label(*name)
                .legend(move |(x, y)| PathElement::new([(x, y), (x + 18, y)], style));
        }
        let mut legend = chart.configure_series_labels();
        legend.position(SeriesLabelPosition::UpperLeft).label_font(("sans-serif", 15)).draw()?;
    }
    Ok(page.present()?)
}
