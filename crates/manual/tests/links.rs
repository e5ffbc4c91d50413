//! The manual's links within the repository.

use std::fs;
use std::path::{Path, PathBuf};

/// The lines of a page that are outside its code blocks.
fn prose(page: &Path) -> Vec<String> {
    let text = fs::read_to_string(page).unwrap();
    text.split("\n```").step_by(2).flat_map(str::lines).map(String::from).collect()
}

/// The anchor that GitHub gives a line, if it is a heading.
fn anchor(line: &str) -> Option<String> {
    let title = line.strip_prefix('#')?.trim_start_matches('#').trim().to_lowercase();
    let kept = title.chars().filter(|c| c.is_alphanumeric() || " -_".contains(*c));
    Some(kept.collect::<String>().replace(' ', "-"))
}

fn resolves(page: &Path, link: &str) -> bool {
    let (path, fragment) = link.split_once('#').unwrap_or((link, ""));
    let target = if path.is_empty() { page.into() } else { page.with_file_name(path) };
    let has_heading =
        || prose(&target).iter().any(|line| anchor(line).is_some_and(|it| it == fragment));
    target.exists() && (fragment.is_empty() || has_heading())
}

#[test]
fn every_link_leads_to_a_file_and_a_heading() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("../..");
    let entries = [root.clone(), root.join("docs")].map(|dir| fs::read_dir(dir).unwrap());
    let paths = entries.into_iter().flatten().map(|entry| entry.unwrap().path());
    let mut links: Vec<(PathBuf, String)> = Vec::new();
    for page in paths.filter(|path| path.extension().is_some_and(|it| it == "md")) {
        for line in prose(&page) {
            let targets = line.split("](").skip(1).filter_map(|rest| rest.split(')').next());
            links.extend(
                targets.filter(|it| !it.contains("://")).map(|it| (page.clone(), it.into())),
            );
        }
    }
    assert!(!links.is_empty());
    links.retain(|(page, link)| !resolves(page, link));
    assert!(links.is_empty(), "broken: {links:#?}");
}
