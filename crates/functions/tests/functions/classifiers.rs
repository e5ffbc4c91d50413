//! The classifier objects that are checked in.

use byway_functions::Classifier;

use crate::support::*;

tests![the_objects_are_built_from_their_source];

/// Linked programs are compared, since an object also holds the compiler's name.
fn the_objects_are_built_from_their_source() {
    let folder = Folder::with(&["make", "clang"]);
    let version = folder.sh("clang -dumpversion");
    if !version.starts_with("14.") {
        skip(&format!("the objects come from clang 14, and this is {}", version.trim()));
    }
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/classifiers");
    folder.sh(&format!("cp -r '{source}' '{source}/../include' .; make -sB -C classifiers"));
    let objects = folder.sh("ls classifiers/*.o");
    assert_eq!(objects.lines().count(), 2);
    for object in objects.lines() {
        let link = |bytes: Vec<u8>| postcard::to_stdvec(&Classifier::new(&bytes).unwrap()).unwrap();
        let checked_in = std::fs::read(format!("{source}/../{object}")).unwrap();
        assert!(link(checked_in) == link(folder.get(object)), "{object} is stale: run make");
    }
}
