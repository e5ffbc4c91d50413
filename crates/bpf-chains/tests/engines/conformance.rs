//! The BPF instruction set conformance suite, on both of our engines.

use byway_bpf_chains::{Arena, Compiled, Engine, Image, Interface, Interpreter, Program};

use crate::support::*;

tests![every_case_without_a_helper_passes,];

/// Names the suite as a table: a heading, then each case's name, code, memory and r0, in hex and
/// with tabs between them.
const CASES: &str = "BYWAY_BPF_CONFORMANCE";

fn every_case_without_a_helper_passes() -> Outcome {
    let path = std::env::var_os(CASES).ok_or(Skip(format!("{CASES} names no table of cases")))?;
    let cases = std::fs::read_to_string(path).unwrap();
    let (mut passed, mut refused) = (0, Vec::new());
    for case in cases.lines().skip(1) {
        let [name, code, memory, r0] = case.split('\t').collect::<Vec<_>>()[..] else {
            panic!("malformed case: {case}");
        };
        let (image, memory) = (Image::from_code(&hex::decode(code).unwrap()), hex::decode(memory));
        let (image, memory) = (image.unwrap(), memory.unwrap());
        let len = memory.len();
        let interface = Interface { context_bytes: len, writable_bytes: len, max_data_bytes: 0 };
        let Ok(program) = Program::validate(&image, interface) else {
            refused.push(name);
            continue;
        };
        let compiled = Compiled::new(program.clone()).unwrap();
        for engine in [&compiled as &dyn Engine, &Interpreter::new(program.clone())] {
            let mut arena = Arena::new(&program);
            arena.context_mut().copy_from_slice(&memory);
            let value = engine.run(&mut arena, 1 << 20).map(|exit| exit.value);
            assert_eq!(value, Ok(u64::from_str_radix(r0, 16).unwrap()), "{name}");
        }
        passed += 1;
    }
    assert_eq!(refused, ["call_unwind_fail", "callx"], "only these call a helper");
    assert!(passed > 300);
    Ok(())
}
