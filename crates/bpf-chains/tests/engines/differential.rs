//! Random programs, which every engine must run alike.

use std::cell::Cell;

use byway_bpf_chains::chain::INTERFACE;
use byway_bpf_chains::{
    Arena, Compiled, Engine, Image, Interface, Interpreter, Kernel, Linked, Pointer, Program,
    Section,
};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use zerocopy::IntoBytes;

use crate::support::*;

tests![the_kernel_agrees_with_both_engines, our_engines_agree_on_loops_calls_and_faults,];

const EXIT: u64 = 0x95;
/// Holds the context's address, and is never written.
const CONTEXT: u8 = 9;

fn slot(opcode: u8, dst: u8, src: u8, offset: i16, imm: i32) -> u64 {
    let registers = u64::from(src << 4 | dst);
    u64::from(opcode) | registers << 8 | u64::from(offset as u16) << 16 | (imm as u64) << 32
}

/// Numbers, with the edges of each width well represented.
fn number() -> impl Strategy<Value = u64> {
    let edge = (select(vec![0, 7, 15, 31, 32, 63]), -2i64..2, any::<bool>());
    let edge = edge.prop_map(|(bit, near, negative)| {
        let value = (1u64 << bit).wrapping_add_signed(near);
        if negative { value.wrapping_neg() } else { value }
    });
    prop_oneof![edge, any::<u64>(), 0..70u64]
}

/// One instruction that the kernel accepts wherever it stands, given three more behind it.
fn instruction() -> impl Strategy<Value = u64> {
    (0..12, any::<[u8; 4]>(), 0..CONTEXT, 0..CONTEXT, number()).prop_map(|drawn| {
        let (kind, [a, b, c, d], dst, src, imm) = drawn;
        let (imm, wide) = (imm as i32, a & 1 == 1);
        let pick = |choices: &[u8]| choices[usize::from(b) % choices.len()];
        let (alu, jump, bits) = if wide { (7, 5, 64) } else { (4, 6, 32) };
        let (base, at) = if a & 2 == 0 { (10, -32) } else { (CONTEXT, 72) };
        let (at, size) = (at + i16::from(c % 4 * 8), d & 0x18);
        let binary = pick(&[0, 1, 2, 3, 4, 5, 6, 7, 9, 10, 11, 12]) << 4;
        let signed = i16::from(matches!(binary, 0x30 | 0x90) && c & 1 == 1);
        let condition = pick(&[1, 2, 3, 4, 5, 6, 7, 10, 11, 12, 13]) << 4 | jump;
        match kind {
            0..3 => slot(binary | 8 | alu, dst, src, signed, 0),
            3 | 4 => {
                let imm = match binary {
                    0x60 | 0x70 | 0xc0 => imm & (bits - 1),
                    0x30 | 0x90 if imm == 0 => -1,
                    _ => imm,
                };
                slot(binary | alu, dst, 0, signed, imm)
            }
            5 if c % 3 == 0 => slot(0x80 | alu, dst, 0, 0, 0),
            5 if c % 3 == 1 => slot(0xb8 | alu, dst, src, 8 << (d % (2 + u8::from(wide))), 0),
            5 => slot(pick(&[0xd4, 0xdc, 0xd7]), dst, 0, 0, 16 << (d % 3)),
            6 => slot(condition | 8, dst, src, i16::from(c % 4), 0),
            7 => slot(condition, dst, 0, i16::from(c % 4), imm),
            8 if wide && size != 0x18 => slot(0x81 | size, dst, base, at, 0),
            8 => slot(0x61 | size, dst, base, at, 0),
            9 => slot(0x62 | size, base, 0, at, imm),
            10 => slot(0x63 | size, base, src, at, 0),
            _ => {
                let op = pick(&[0, 1, 0x40, 0x41, 0x50, 0x51, 0xa0, 0xa1, 0xe1, 0xf1]);
                slot(if wide { 0xdb } else { 0xc3 }, base, src, at, op.into())
            }
        }
    })
}

/// Loads the registers and the top of the stack from the context, runs `body`, and stores them.
fn framed(body: &[u64]) -> Vec<u64> {
    let each = |opcode: fn(u8) -> u64| (0..CONTEXT).map(opcode);
    let stack = (1..=4).map(|word| slot(0x7b, 10, word, -8 * i16::from(word), 0));
    each(|r| slot(0x79, r, CONTEXT, 8 * i16::from(r), 0))
        .chain(stack)
        .chain(body.iter().copied())
        .chain([slot(0x05, 0, 0, 0, 0); 3])
        .chain(each(|r| slot(0x7b, CONTEXT, r, 8 * i16::from(r), 0)))
        .chain([slot(0xb7, 0, 0, 0, 0), EXIT])
        .collect()
}

fn the_kernel_agrees_with_both_engines() -> Outcome {
    const BODY: usize = 40;
    const MARK: u64 = 0x1234_5678_0000_00b7;
    let slots = framed(&[0; BODY]).len();
    // An object with room for the program, behind an instruction that finds the context.
    let source = format!(
        r#"struct byway_chain context __attribute__((section(".bss.byway")));
        __attribute__((section("socket"))) int entry(void *packet) {{
            asm volatile("r9 = context ll; {}");
            __builtin_unreachable();
        }}"#,
        "r0 = 0x12345678;".repeat(slots)
    );
    need_kernel()?;
    let template = compile(&[], &source)?;
    let room = template.windows(8).position(|bytes| bytes == MARK.as_bytes()).unwrap();

    let (loaded, tried) = (Cell::new(0), Cell::new(0));
    check(100, (vec(instruction(), BODY), vec(vec(number(), 13), 8)), |(body, inputs)| {
        let mut object = template.clone();
        object[room..][..slots * 8].copy_from_slice(framed(&body).as_bytes());
        let image = Linked::new(&object, INTERFACE).unwrap().image;
        let program = Program::validate(&image, INTERFACE).unwrap();
        tried.set(tried.get() + 1);
        let Ok(kernel) = Kernel::new(&object, program.clone()) else { return };
        loaded.set(loaded.get() + 1);
        let compiled = Compiled::new(program.clone()).unwrap();
        for input in inputs {
            let run = |engine: &dyn Engine| {
                let mut arena = Arena::new(&program);
                arena.context_mut()[..104].copy_from_slice(input.as_bytes());
                engine.run(&mut arena, 0).unwrap();
                arena.context()[..104].to_vec()
            };
            assert_eq!(run(&compiled), run(&kernel));
            assert_eq!(run(&Interpreter::new(program.clone())), run(&kernel));
        }
    });
    // Kernels before 6.6 lack the signed instructions that nearly every program here has.
    if loaded.get() == 0 {
        return Err(Skip("the kernel does not know version 4 of the instruction set".into()));
    }
    assert!(loaded.get() * 2 > tried.get(), "the kernel took only {}", loaded.get());
    Ok(())
}

/// Also what the kernel would refuse: loops, stray accesses, and divisions by a constant zero.
fn unverifiable_instruction() -> impl Strategy<Value = u64> {
    let access = select(vec![0x61, 0x69, 0x71, 0x79, 0x62, 0x6b, 0x73, 0x7b, 0xdb]);
    let offset = prop_oneof![-1700..-1400i16, -1100..-1000i16, -600..-500i16, -8..140i16];
    let stray = (access, 0..CONTEXT, select(vec![CONTEXT, CONTEXT, 10, 10, 1]), offset);
    let stray = stray.prop_map(|(opcode, value, base, offset)| {
        // The validator refuses an offset from r10 itself that is below the frame.
        let offset = if base == 10 { offset % 513 } else { offset };
        match opcode & 7 {
            1 => slot(opcode, value, base, offset, 0),
            _ => slot(opcode, base, value, offset, 0),
        }
    });
    let constant = (select(vec![0x34, 0x37, 0x94, 0x97, 0x64, 0x77, 0xc4]), 0..CONTEXT, number());
    prop_oneof![
        40 => instruction(),
        2 => stray,
        // Constants, which the compiler follows.
        8 => (0..CONTEXT, number()).prop_map(|(dst, imm)| slot(0xb7, dst, 0, 0, imm as i32)),
        2 => (0..CONTEXT).prop_map(|dst| slot(0xbf, dst, CONTEXT, 0, 0)),
        // Stack addresses and small lengths, for the built-in functions.
        3 => (1..3u8, select(vec![CONTEXT, 10])).prop_map(|(dst, src)| slot(0xbf, dst, src, 0, 0)),
        2 => (1..3u8, -512..100).prop_map(|(dst, imm): (u8, i32)| slot(0x17, dst, 0, 0, -2 * imm)),
        3 => (0..40).prop_map(|len| slot(0xb7, 3, 0, 0, len)),
        1 => (1..4).prop_map(|builtin| slot(0x85, 0, 2, 0, builtin)),
        2 => constant.prop_map(|(opcode, dst, imm)| slot(opcode, dst, 0, 0, imm as i32)),
        1 => (0..CONTEXT, -9..0i16).prop_map(|(dst, back)| slot(0x45, dst, 0, back, 1)),
    ]
}

fn our_engines_agree_on_loops_calls_and_faults() -> Outcome {
    let interface = Interface { context_bytes: 128, writable_bytes: 112, max_data_bytes: 128 };
    let sections = [true, false].map(|read_only| Section {
        name: String::new(),
        size: 64,
        data: vec![7; 40],
        read_only,
        pointers: vec![Pointer { offset: 8, section: Image::CONTEXT }],
    });
    let function = (vec(unverifiable_instruction(), 1..16), vec(any::<(u8, u8)>(), 0..3));
    check(300, (vec(function, 1..4), vec(number(), 16)), |(functions, input)| {
        // Each function may call those behind it.
        let mut code = vec![slot(0xbf, CONTEXT, 1, 0, 0)];
        let (mut starts, mut calls) = (Vec::new(), Vec::new());
        for (index, (body, callees)) in functions.iter().enumerate() {
            starts.push(code.len());
            for (at, callee) in callees.iter().filter(|_| index + 1 < functions.len()) {
                let callee = index + 1 + usize::from(*callee) % (functions.len() - index - 1);
                calls.push((code.len() + 13 + usize::from(*at) % body.len(), callee));
            }
            code.extend(framed(body));
        }
        for (at, callee) in calls {
            code[at] = slot(0x85, 0, 1, 0, (starts[callee] - at - 1) as i32);
        }
        // The last function may end in `abort`.
        if input[0] % 8 == 1 {
            *code.last_mut().unwrap() = slot(0x85, 0, 2, 0, 4);
        }
        let image = Image { code, sections: sections.to_vec() };
        let program = Program::validate(&image, interface).unwrap();
        let run = |engine: &dyn Engine| {
            let mut arena = Arena::new(&program);
            arena.context_mut().copy_from_slice(input.as_bytes());
            let outcome = engine.run(&mut arena, 2000);
            let memory = [arena.data(), arena.context()].concat();
            arena.reset(0);
            assert_eq!(arena.data(), Arena::new(&program).data());
            (outcome, memory)
        };
        let compiled = Compiled::new(program.clone()).unwrap();
        assert_eq!(run(&compiled), run(&Interpreter::new(program.clone())));
    });
    Ok(())
}
