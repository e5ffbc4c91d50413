//! The shipped programs against models, however they are compiled and run.

use std::collections::{BTreeMap, HashMap};
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;
use std::process::Command;

use byway_bpf_chains::programs::filter::{self, Filter};
use byway_bpf_chains::programs::{kv, runs};
use byway_bpf_chains::{Function, Request, RunChain};
use proptest::collection::{btree_map, vec};
use proptest::prelude::*;
use zerocopy::{FromBytes, IntoBytes};

use crate::support::*;

tests![
    the_programs_match_their_models,
    the_kernel_runs_the_same_objects,
    the_objects_match_their_source,
    a_new_database_has_the_layout_of_bpf_kv,
    a_damaged_index_is_an_error,
    a_run_grows_more_index_levels_and_a_refused_one_changes_nothing,
    another_build_matches_the_models("clang", "v1"),
    another_build_matches_the_models("clang-19", "v2"),
    another_build_matches_the_models("clang-19", "v4"),
];

const NAMES: [&str; 6] = ["kv_get", "kv_multi_get", "kv_range", "kv_sum", "runs_get", "filter"];

/// Functions to run in place of the shipped ones of the same name.
type Substitutes = HashMap<&'static str, Function>;

struct Target<'a>(File, &'a Substitutes);

impl RunChain for Target<'_> {
    fn run_chain(&self, request: Request<'_>, output: &mut [u8]) -> io::Result<usize> {
        let function = self.1.get(request.function.name()).unwrap_or(request.function);
        self.0.run_chain(Request { function, ..request }, output)
    }
}

fn database(levels: u32) -> Vec<u8> {
    let mut bytes = Vec::new();
    kv::create(&mut bytes, levels).unwrap();
    bytes
}

/// A tree with gaps between its keys, distinct values, and a log that is partly out of order.
fn irregular(stride: u64) -> (Vec<u8>, BTreeMap<u64, kv::Value>) {
    let mut bytes = database(2);
    let mut words = <[u64]>::ref_from_bytes(&bytes[..32 * 512]).unwrap().to_vec();
    let mut model = BTreeMap::new();
    for node in words.chunks_mut(64) {
        node[2..33].iter_mut().for_each(|key| *key = *key * stride + 5);
        if node[1] == 1 {
            let shuffled = node[2] as usize % 32;
            node[33..][..shuffled].reverse();
            for slot in 0..31 {
                let at = (node[33 + slot] - kv::POINTER) as usize;
                bytes[at..][..8].copy_from_slice(node[2 + slot].wrapping_mul(!77).as_bytes());
                model.insert(node[2 + slot], bytes[at..][..64].try_into().unwrap());
            }
        }
    }
    bytes[..32 * 512].copy_from_slice(words.as_bytes());
    (bytes, model)
}

fn check_kv(cases: u32, substitutes: &Substitutes) {
    for stride in [1, 3, u64::MAX / 961] {
        let (bytes, model) = irregular(stride);
        let file = Target(file_of(&bytes), substitutes);
        let key = (0..970u64, 0..7u64)
            .prop_map(|(n, near)| n.saturating_mul(stride).saturating_add(near));
        check(cases, vec(key, 2..40), |keys| {
            let expected: Vec<_> = keys.iter().map(|key| model.get(key).copied()).collect();
            assert_eq!(kv::get(&file, keys[0]).unwrap(), expected[0]);
            assert_eq!(kv::multi_get(&file, &keys).unwrap(), expected);
            let range = keys[0]..keys[1];
            let wanted = model.iter().filter(|(key, _)| range.contains(key));
            let wanted: Vec<_> = wanted.map(|(key, value)| (*key, *value)).collect();
            let records: io::Result<Vec<_>> = kv::range(&file, range.clone()).collect();
            assert_eq!(records.unwrap(), wanted);
            let words = wanted.iter().map(|(_, value)| u64::read_from_prefix(value).unwrap().0);
            assert_eq!(kv::sum(&file, range).unwrap(), words.fold(0, u64::wrapping_add));
        });
    }
}

fn check_runs(cases: u32, substitutes: &Substitutes) {
    let value = (prop_oneof![0..20usize, 1900..=2048usize], any::<u8>());
    let run = btree_map(0..200u64, proptest::option::of(value), 0..60);
    check(cases, vec(run, 1..=16), |all| {
        let (file, mut model) = (Target(file_of(&[]), substitutes), BTreeMap::new());
        for run in all {
            let bytes = |(len, first): (usize, u8)| (0..len).map(|i| first ^ i as u8).collect();
            let run: Vec<(u64, Option<Vec<u8>>)> =
                run.into_iter().map(|(key, value)| (key, value.map(bytes))).collect();
            runs::append(&file.0, run.clone(), |_| Ok(())).unwrap();
            model.extend(run);
        }
        for key in (0..202).step_by(3) {
            assert_eq!(runs::get(&file, key).unwrap(), model.get(&key).cloned().flatten());
        }
    });
}

fn check_filter(cases: u32, substitutes: &Substitutes) {
    let bytes: Vec<_> = (0..50_000u32).map(|n| (n.wrapping_mul(n) / 251) as u8).collect();
    let file = Target(file_of(&bytes), substitutes);
    let shape = (prop_oneof![1..40usize, 2000..=2048usize], 1..=8usize, any::<usize>());
    check(cases, (shape, 0..900usize, 0..60_000usize, any::<[u8; 2]>()), |drawn| {
        let ((record_bytes, width, place), start, end, bounds) = drawn;
        let width = width.min(record_bytes);
        let place = place % (record_bytes - width + 1);
        let [low, high] = bounds.map(|bound| u64::from(bound) << (8 * (width - 1)));
        let filter = Filter { record_bytes, field: place..place + width, values: low..=high };
        let records = bytes.get(start..end.min(bytes.len())).unwrap_or_default();
        let expected = records.chunks_exact(record_bytes).filter(|record| {
            let field = record[filter.field.clone()].iter().rev();
            filter.values.contains(&field.fold(0, |sum, &byte| sum << 8 | u64::from(byte)))
        });
        let mut found = Vec::<u8>::new();
        filter::scan(&file, start as u64..end as u64, &filter, |r| found.extend(r)).unwrap();
        assert_eq!(found, expected.flatten().copied().collect::<Vec<u8>>());
    });
}

fn check_all(cases: u32, substitutes: &Substitutes) {
    check_kv(cases, substitutes);
    check_runs(cases / 4, substitutes);
    check_filter(cases, substitutes);
}

fn the_programs_match_their_models() -> Outcome {
    check_all(100, &Substitutes::new());
    Ok(())
}

fn the_kernel_runs_the_same_objects() -> Outcome {
    need_kernel()?;
    let (mut substitutes, mut refusals) = (Substitutes::new(), Vec::new());
    for name in NAMES {
        match Function::link_in_kernel(&shipped_object(name)) {
            Ok(function) => drop(substitutes.insert(name, function)),
            Err(error) => {
                let error = error.to_string();
                let last: Vec<_> = error.lines().rev().take(4).collect();
                refusals.push(format!("{name}: {last:?}"));
            }
        }
    }
    check_all(20, &substitutes);
    if !refusals.is_empty() {
        return Err(Skip(format!("this kernel's verifier refuses {}", refusals.join("; "))));
    }
    Ok(())
}

/// Builds every program from its source.
fn build(clang: &str, cpu: &str) -> Outcome<Substitutes> {
    need_tool(clang)?;
    let dir = tempfile::tempdir().unwrap();
    let mut make = Command::new("make");
    make.args(["-s", "-C", &format!("{CRATE}/programs"), &format!("CLANG={clang}")]);
    make.args([format!("CPU={cpu}"), format!("OUT={}", dir.path().display())]);
    assert!(make.status().unwrap().success());
    let link = |name| Function::link(&fs::read(dir.path().join(format!("{name}.o"))).unwrap());
    Ok(NAMES.into_iter().map(|name| (name, link(name).unwrap())).collect())
}

/// The clang that built the objects must give the same instructions and data again. Another gives
/// different ones, so then both builds must match the models.
fn the_objects_match_their_source() -> Outcome {
    let files = fs::read_dir(format!("{CRATE}/programs")).unwrap().map(|file| file.unwrap().path());
    for file in files.filter(|file| file.extension().is_some_and(|end| end == "o" || end == "c")) {
        assert!(
            NAMES.iter().any(|name| file.file_stem().unwrap() == *name),
            "{file:?} is untested"
        );
    }
    let fresh = build("clang", "v3")?;
    if !need_tool("clang")?.contains("clang version 14.") {
        check_all(12, &fresh);
        return Err(Skip("the source matches the models, but clang 14 built the objects".into()));
    }
    for name in NAMES {
        let committed = Function::link(&shipped_object(name)).unwrap();
        assert!(committed.image() == fresh[name].image(), "{name}.o is stale: run make");
    }
    Ok(())
}

fn another_build_matches_the_models(clang: &str, cpu: &str) -> Outcome {
    check_all(12, &build(clang, cpu)?);
    Ok(())
}

fn a_new_database_has_the_layout_of_bpf_kv() -> Outcome {
    let bytes = database(3);
    let word = |at: usize| u64::read_from_prefix(&bytes[at..]).unwrap().0;
    let (leaves, log) = (32 * 512, 993 * 512);
    assert_eq!(bytes.len(), log + 29_792 * 64);
    assert_eq!([word(0), word(8), word(24), word(264)], [0, 0, 961, kv::POINTER | 512]);
    assert_eq!([word(512), word(31 * 512), word(leaves + 8)], [1024, 0, 1]);
    assert_eq!(word(leaves + 272), kv::POINTER | (log as u64 + 64));
    for (key, value) in bytes[log..].chunks(64).enumerate() {
        assert_eq!(value, format!("{key:>63}\0").as_bytes());
    }
    assert_eq!(kv::trim(&kv::get(&file_of(&bytes), 29_790).unwrap().unwrap()), b"29790");
    Ok(())
}

fn a_damaged_index_is_an_error() -> Outcome {
    let bytes = database(3);
    let (leaf, pointer) = (32 * 512, kv::POINTER);
    let every_way = |file: &File| {
        [
            kv::get(file, 0).err(),
            kv::multi_get(file, &[40, 0]).err(),
            kv::sum(file, 0..100).err(),
            kv::range(file, 0..100).find_map(Result::err),
        ]
        .map(|error| error.is_some_and(|error| error.to_string().contains("damaged")))
    };
    let damaged = |at: u64, word: u64| {
        let file = file_of(&bytes);
        file.write_all_at(word.as_bytes(), at).unwrap();
        every_way(&file)
    };
    for (at, word) in [
        (264, pointer),              // the root points at itself
        (512 + 264, pointer | 512),  // and so does an inner node
        (264, 512),                  // not a pointer
        (264, pointer | 1024),       // the wrong child
        (264, pointer | 1 << 40),    // past the end
        (264, u64::MAX - 511),       // past any end
        (8, 2),                      // no such type
        (leaf + 40, 0),              // keys out of order
        (leaf + 264, pointer | 512), // a value in the index
        (leaf + 264, pointer | 1 << 40),
    ] {
        assert_eq!(damaged(at, word), [true; 4], "{word:#x} at {at}");
    }
    for sibling in [0, 512, leaf, leaf + 8, 1 << 40] {
        assert_eq!(damaged(leaf, sibling), [false, false, true, true], "sibling {sibling}");
    }
    for len in [0, 100, 512, 993 * 512 + 10] {
        assert_eq!(every_way(&file_of(&bytes[..len])), [true; 4], "cut at {len}");
    }
    Ok(())
}

fn a_run_grows_more_index_levels_and_a_refused_one_changes_nothing() -> Outcome {
    let file = file_of(&[]);
    let entries = (0..40_000u64).map(|n| (n * 2, Some(n.to_le_bytes().repeat(3))));
    runs::append(&file, entries, File::sync_data).unwrap();
    let unsorted = (0..1000).chain([5]).map(|key| (key, None::<&[u8]>));
    assert!(runs::append(&file, unsorted, File::sync_data).is_err());
    for n in (0..40_000u64).step_by(97) {
        assert_eq!(runs::get(&file, n * 2).unwrap(), Some(n.to_le_bytes().repeat(3)));
        assert_eq!(runs::get(&file, n * 2 + 1).unwrap(), None);
    }
    assert!(runs::get(&file_of(&[7; 5000]), 1).is_err());
    assert!(runs::append(&file_of(&[7; 5000]), [(1, Some(b"x"))], File::sync_data).is_err());
    Ok(())
}
