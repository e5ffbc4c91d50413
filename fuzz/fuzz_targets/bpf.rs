//! Whatever the validator accepts must compile, and run the same compiled as interpreted.

#![no_main]

use byway_bpf_chains::{Arena, Compiled, Engine, Image, Interface, Interpreter, Program, Section};

const INTERFACE: Interface =
    Interface { context_bytes: 256, writable_bytes: 128, max_data_bytes: 4096 };

fn compare(image: &Image) {
    let Ok(program) = Program::validate(image, INTERFACE) else { return };
    let run = |engine: &dyn Engine| {
        let mut arena = Arena::new(&program);
        arena.context_mut().iter_mut().zip(0..=255).for_each(|(byte, value)| *byte = value);
        let outcome = engine.run(&mut arena, 10_000);
        (outcome, [arena.data(), arena.context()].concat())
    };
    let compiled = Compiled::new(program.clone()).expect("a valid program compiles");
    assert_eq!(run(&compiled), run(&Interpreter::new(program.clone())));
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if let Ok(image) = Image::decode(bytes) {
        compare(&image);
    }
    // Bare instructions reach the engines far more often.
    let mut image = Image::from_code(&bytes[..bytes.len() / 8 * 8]).expect("whole slots");
    image.code.push(0x95);
    image.sections = vec![Section { size: 64, ..Section::default() }; 2];
    image.sections[0].read_only = true;
    compare(&image);
});
