//! Results as files: one self-contained page with plots, and the same figures as CSV and JSON.

mod page;
mod plot;

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};

use crate::Results;

const PAGE: &str = "index.html";
const FILES: [&str; 3] = [PAGE, "results.csv", "results.json"];
/// In every page written here, so that a report replaces only an earlier report.
const SIGNATURE: &str = r#"<meta name="generator" content="byway bench">"#;

/// Checks, before a long run, that a report can go in `dir` without replacing anything else.
pub fn prepare(dir: &Path) -> Result<()> {
    let writable = fs::create_dir_all(dir).and_then(|()| tempfile::tempfile_in(dir));
    writable.with_context(|| format!("cannot write a report in {dir:?}"))?;
    let is_report = fs::read_to_string(dir.join(PAGE)).is_ok_and(|page| page.contains(SIGNATURE));
    let is_free = FILES.iter().all(|name| fs::symlink_metadata(dir.join(name)).is_err());
    ensure!(is_report || is_free, "a report would replace files in {dir:?}; name another folder");
    Ok(())
}

/// Writes the report's files.
pub fn write(dir: &Path, results: &Results) -> Result<()> {
    let texts = [page::render(results)?, csv(results)?, serde_json::to_string_pretty(results)?];
    FILES.iter().zip(texts).try_for_each(|(name, text)| {
        fs::write(dir.join(name), text).with_context(|| format!("cannot write {name} in {dir:?}"))
    })
}

/// One line for each quantity, labelled as measured, modelled or published.
pub fn csv(results: &Results) -> Result<String> {
    let mut csv = csv::Writer::from_writer(Vec::new());
    csv.write_record(["cell", "subject", "kind", "value", "unit"])?;
    for cell in &results.cells {
        let kind = if cell.modelled { "modelled" } else { "measured" };
        let mut line = |subject: &str, kind: &str, value: Option<f64>, unit: &str| {
            let value = value.map(|value| format!("{value:.3}")).unwrap_or_default();
            csv.write_record([&cell.name, subject, kind, &value, unit])
        };
        for row in &cell.rows {
            line(&row.label(), kind, Some(row.ns_per_op), "ns/op")?;
            line(&row.label(), kind, Some(1e9 / row.ns_per_op), "ops/s")?;
            line(&row.label(), kind, Some(row.cpu_ns_per_op), "CPU ns/op")?;
            if row.ratio.is_some() {
                line(&row.label(), kind, row.ratio, "times Byway's time")?;
            }
        }
        for figure in &cell.figures {
            let kind = if figure.published { "published" } else { kind };
            line(&figure.name, kind, Some(figure.value), figure.unit)?;
        }
        let texts = [("note", &cell.notes[..]), ("skipped", cell.skipped.as_slice())];
        for (kind, texts) in texts.into_iter().chain([("error", cell.error.as_slice())]) {
            texts.iter().try_for_each(|text| line(text, kind, None, ""))?;
        }
    }
    Ok(String::from_utf8(csv.into_inner()?)?)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Machine, Outcome};

    #[test]
    fn a_report_keeps_text_as_text_and_replaces_only_itself() {
        let dir = tempfile::tempdir().unwrap();
        let cell = Outcome { error: Some("<script>, \"x\"".into()), ..Outcome::default() };
        let results = Results { version: 1, machine: Machine::this(), cells: vec![cell] };
        write(dir.path(), &results).unwrap();
        assert!(!fs::read_to_string(dir.path().join(PAGE)).unwrap().contains("<script>"));
        assert!(csv(&results).unwrap().contains(r#""<script>, ""x""",error"#));
        prepare(dir.path()).unwrap();
        fs::write(dir.path().join(PAGE), "my home page").unwrap();
        assert!(prepare(dir.path()).is_err());
    }
}
