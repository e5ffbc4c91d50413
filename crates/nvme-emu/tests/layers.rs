//! The crate's imports point downwards, through the layers that `lib.rs` lists.

use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};

/// Each top-level module's depth. The `mod` lines of one paragraph of `lib.rs` are one layer.
fn layers(lib: &str) -> HashMap<&str, usize> {
    let mut layers = HashMap::new();
    for (depth, paragraph) in lib.split("\n\n").enumerate() {
        let names = paragraph.lines().filter_map(|it| it.strip_prefix("mod ")?.strip_suffix(';'));
        layers.extend(names.map(|name| (name, depth)));
    }
    layers
}

/// The first segments of the paths in `source` that start at the crate's root, which `super` also
/// does if repeated `nesting` times. Comments and the file's unit tests are left out.
fn imports(source: &str, nesting: usize) -> Vec<&str> {
    let lines = source.lines().take_while(|line| *line != "#[cfg(test)]");
    let code = lines.filter(|line| !line.trim_start().starts_with("//"));
    let roots = ["crate::".to_owned(), "super::".repeat(nesting)];
    let paths = code.flat_map(|line| roots.iter().flat_map(|root| line.split(root).skip(1)));
    paths.filter_map(|path| path.split(|c: char| !c.is_alphanumeric() && c != '_').next()).collect()
}

fn files_under(path: PathBuf) -> Vec<PathBuf> {
    match fs::read_dir(&path) {
        Ok(entries) => entries.flat_map(|entry| files_under(entry.unwrap().path())).collect(),
        Err(_) => vec![path],
    }
}

#[test]
fn imports_point_downwards() {
    let src = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let lib = fs::read_to_string(src.join("lib.rs")).unwrap();
    let layers = layers(&lib);
    let depths = ["controller", "poller", "plain", "datapath"].map(|name| layers[name]);
    assert!(depths.is_sorted_by(|above, below| above < below));
    assert_eq!([layers["chains"], layers["router"]], [layers["plain"]; 2]);

    let mut faults = Vec::new();
    for file in files_under(src.clone()).into_iter().filter(|file| *file != src.join("lib.rs")) {
        let path = file.strip_prefix(&src).unwrap().with_extension("");
        let segments: Vec<_> = path.iter().filter(|it| *it != "mod").collect();
        let module = segments[0].to_str().unwrap();
        // A re-export of the root is no module, and so is refused too.
        for import in imports(&fs::read_to_string(&file).unwrap(), segments.len()) {
            if import != module && layers.get(import).is_none_or(|it| *it <= layers[module]) {
                faults.push(format!("{} imports crate::{import}", file.display()));
            }
        }
    }
    assert!(faults.is_empty(), "these are not in a lower layer:\n{}", faults.join("\n"));
}

#[test]
fn every_way_to_name_the_root_is_seen() {
    let source = "use crate::a::B;\nuse super::c;\n// crate::d\nsuper::super::e::f(crate::G)\n";
    assert_eq!(imports(source, 2), ["a", "G", "e"]);
    assert_eq!(imports("use crate::{a, b};", 1), [""]);
}
