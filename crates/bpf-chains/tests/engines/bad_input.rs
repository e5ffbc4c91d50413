//! Programs and objects that are wrong, by mistake or on purpose.

use std::io::Write;

use byway_bpf_chains::chain::{Chain, Failure, INTERFACE, Read};
use byway_bpf_chains::{
    ChainError, Compiled, Engine, FaultKind, Function, Image, Interpreter, Pointer, Program,
    RunChain, Section,
};
use proptest::collection::vec;
use proptest::prelude::*;

use crate::support::*;

tests![
    an_absurd_section_size_is_an_error,
    what_a_memory_function_wrote_is_gone_in_the_next_chain,
    a_fault_names_its_instruction_and_line,
    no_chain_sees_an_earlier_one,
    a_result_is_appended_within_its_limits,
    constants_variables_and_calls_work_at_each_level_of_optimisation,
    the_validator_refuses_broken_control_flow,
    machine_code_grows_in_step_with_the_program,
    a_damaged_object_is_refused_or_runs_safely,
];

fn a_fault_names_its_instruction_and_line() -> Outcome {
    let source = "static const int table[4] = { 1, 2, 3, 4 };
        BYWAY_CHAIN(faulty, chain) {
            volatile __u64 *input = (void *)chain->scratch;
            if (*input == 0) return *(volatile int *)input[1];
            if (*input == 1) ((volatile __u8 *)chain->data)[0] = 1;
            if (*input == 2) ((volatile int *)table)[input[1] & 3] = 1;
            while (*input == 3) {}
            if (*input == 4) return byway_read(chain, 0, 0);
            if (*input == 5) for (int i = 0; i < 17; i++) byway_read(chain, 0, 1);
            if (*input == 6) return byway_read(chain, 0, 65536) + byway_read(chain, 0, 1);
            if (*input == 7) return byway_read(chain, -1, 2);
            if (*input == 8) return byway_done(chain, 4097);
            return *input == 10 ? -5 : 0;
        }";
    let object = compile(&["-g"], source)?;
    let (function, file) = (Function::link(&object).unwrap(), file_of(b"data"));
    let run = |case: u8| file.run_chain(function.request(0, 4, &[case]), &mut []).unwrap_err();
    use FaultKind::*;
    let kinds = [Load, Store, Store, Fuel, Hops, Reads, Reads, Reads, Result, Stalled];
    for (case, kind) in (0..).zip(kinds) {
        let error = run(case).downcast::<ChainError>().unwrap();
        let Failure::Fault(fault) = error.failure else { panic!("{error}") };
        assert_eq!(fault.kind, kind, "case {case}");
        let text = error.to_string();
        assert!(text.contains(&format!("instruction {} ", fault.instruction)), "{text}");
        assert!(
            text.contains(&format!(
                "test.c:{}",
                if case < 4 { format!("{}: ", case + 4) } else { String::new() }
            )),
            "{text}"
        );
    }
    assert_eq!(run(10).to_string(), "faulty: the program returned -5");
    Ok(())
}

fn a_result_is_appended_within_its_limits() -> Outcome {
    let source = "static __u8 variable[8];
        BYWAY_CHAIN(append, chain) {
            __u64 *input = (void *)chain->scratch;
            if (input[0] == 1) byway_append(chain, chain->data, 1);
            if (chain->hop == 1) return byway_done(chain, input[3]);
            byway_append(chain, input[0] == 2 ? variable : chain->data + input[1], input[2]);
            return byway_read(chain, 0, 1);
        }";
    let function = Function::link(&compile(&[], source)?).unwrap();
    for (input, expected) in [
        ([0, 1, 2, 1], Ok(b"at\0".to_vec())),
        ([0, 0, 0, 2], Ok(vec![0, 0])),
        ([0, 4, 65532, 4], Ok(vec![0; 65536])),
        ([0, 4, 65532, 5], Err("65536 in all")),
        ([0, 0, 1, 4097], Err("4096 bytes of scratch")),
        ([0, 4, 65533, 0], Err("outside scratch and data")),
        ([0, 4097u64.wrapping_neg(), 1, 0], Err("outside scratch and data")),
        ([0, 1 << 32, 1, 0], Err("outside scratch and data")),
        ([0, 0, 1 << 32, 0], Err("outside scratch and data")),
        ([2, 0, 1, 0], Err("outside scratch and data")),
        ([1, 0, 1, 0], Err("appends twice")),
    ] {
        for (engine, ran) in run_in_each_engine(&function, b"data", &input) {
            match &expected {
                Ok(result) => assert!(ran.as_ref() == Ok(result), "{engine}, {input:?}"),
                Err(words) => assert!(ran.unwrap_err().contains(words), "{engine}, {input:?}"),
            }
        }
    }
    Ok(())
}

fn no_chain_sees_an_earlier_one() -> Outcome {
    let source = "static volatile __u64 zero, seven = 7;
        BYWAY_CHAIN(snoop, chain) {
            volatile __u64 stack[60];
            __u64 seen = zero | (seven ^ 7), *words = (void *)chain->scratch;
            for (int i = 0; i < 60; i++) { seen |= stack[i]; stack[i] = -1; }
            for (int i = 1; i < 512; i++) seen |= words[i];
            for (int i = 4; i < 65536; i++) seen |= chain->data[i];
            words[words[0] % 512] = zero = seven = -1;
            words[0] = seen;
            return byway_done(chain, 8);
        }";
    let object = compile(&[], source)?;
    let program = Function::link(&object).unwrap().program().clone();
    let compiled = Compiled::new(program.clone()).unwrap();
    for engine in [&compiled as &dyn Engine, &Interpreter::new(program.clone())] {
        let mut chain = Chain::new(&program);
        let mut run = |len, input: &[u8], file_len: u64| {
            chain.start(Read { offset: 0, len }, input.len()).unwrap().copy_from_slice(input);
            let read = |_, buffer: &mut [u8], offset| {
                let len = buffer.len().min((file_len - offset) as usize);
                buffer[..len].fill(0xff);
                Ok(len)
            };
            chain.finish(engine, read).unwrap().unwrap() != [0; 8]
        };
        assert!(run(65536, &[1; 4096], 1 << 20), "the program sees what is there");
        assert!(!run(9000, &[255, 1], 4));
        assert!(!run(4, &[3], 4));
        assert!(!run(0, &[], 4));

        // Nor a chain of another program, whose memory is laid out differently.
        run(65536, &[1; 4096], 1 << 20);
        let section = Section { size: 9000, data: vec![1; 9000], ..Section::default() };
        let other = Image { code: vec![0x95], sections: vec![section] };
        chain.assign(&Program::validate(&other, INTERFACE).unwrap());
        chain.start(Read { offset: 0, len: 65536 }, 4096).unwrap().fill(1);
        chain.buffer(0).fill(1);
        chain.assign(&program);
        chain.start(Read::default(), 0).unwrap();
        assert_eq!(chain.finish(engine, |_, _, _| Ok(0)).unwrap(), Ok(&[0; 8][..]));
    }
    Ok(())
}

fn constants_variables_and_calls_work_at_each_level_of_optimisation() -> Outcome {
    let source = r#"static const char *digits(void) { return "0123456789abcdef"; }
        static const __u32 weights[] = { 1, 10, 100, 1000 };
        static __u32 total = 5;
        static __attribute__((noinline)) void add(__u32 *to, __u32 n) { *to += n; }
        static __attribute__((noinline)) __u32 weigh(__u8 byte, __u32 hop) {
            __u32 sum = 0;
            add(&sum, byte * weights[hop % 4]);
            return sum;
        }
        BYWAY_CHAIN(tally, chain) {
            add(&total, weigh(chain->data[0], chain->hop));
            if (chain->data_len) return byway_read(chain, chain->hop + 1, 1);
            for (int i = 0; i < 4; i++) chain->scratch[i] = digits()[total >> (12 - 4 * i) & 15];
            return byway_done(chain, 4);
        }"#;
    for level in ["-O0", "-O1", "-O2", "-Os"] {
        let object = compile(&[level, "-g"], source)?;
        let (function, file) = (Function::link(&object).unwrap(), file_of(&[1, 2, 3, 4]));
        for _ in 0..2 {
            let mut result = [0; 4];
            file.run_chain(function.request(0, 1, &[]), &mut result).unwrap();
            assert_eq!(result, format!("{:04x}", 4321 + 5).as_bytes(), "{level}");
        }
    }
    Ok(())
}

fn the_validator_refuses_broken_control_flow() -> Outcome {
    let refusal = |code: &[u64]| {
        let image = Image { code: code.to_vec(), sections: vec![] };
        Program::validate(&image, INTERFACE).unwrap_err().to_string()
    };
    let call = |distance: i32| 0x1085 | (distance as u64) << 32;
    let nested: Vec<_> = [call(1), 0x95].repeat(8).into_iter().chain([0x95]).collect();
    for (code, reason) in [
        (&[][..], "0 instructions"),
        (&[0x95; 8193], "8193 instructions"),
        (&[0xb7], "runs past the end"),
        (&[0x1_0005, 0x95], "jumps out of the program"),
        (&[0x1_0005, 0x18, 0, 0x95], "into the middle"),
        (&[0x95, 0x18], "lacks its second half"),
        (&[call(2), 0x1_0005, 0x95, 0x95], "jumps out of its function"),
        (&[call(-1), 0x95], "recurses"),
        (&[call(1), 0x95, call(-1), 0x95], "recurses"),
        (&nested, "more than 8 deep"),
        (&[0x1_0000_0085, 0x95], "helper"),
        (&[0x9_0000_2085, 0x95], "built-in function that does not exist"),
        (&[0xfdf8_0a7b, 0x95], "overruns a stack frame"),
        (&[0xa1bf, 0xffff_fdf8_0000_0107, 0x95], "overruns a stack frame"),
        (&[0x0ab7, 0x95], "frame pointer"),
        (&[0x0bb7, 0x95], "register"),
        (&[0x2018, 0, 0x95], "data that does not exist"),
        (&[0x20, 0x95], "not a BPF instruction"),
    ] {
        assert!(refusal(code).contains(reason), "{reason}: {}", refusal(code));
    }
    for (offset, section) in [(1, 0), (u32::MAX, 0), (0, 1)] {
        let pointers = vec![Pointer { offset, section }];
        let sections = vec![Section { size: 8, pointers, ..Section::default() }];
        assert!(Program::validate(&Image { code: vec![0x95], sections }, INTERFACE).is_err());
    }
    let huge = Section { size: u32::MAX, ..Section::default() };
    assert!(
        Program::validate(&Image { code: vec![0x95], sections: vec![huge] }, INTERFACE).is_err()
    );
    Ok(())
}

/// An optimiser would copy the long computation to each of the exits that use it.
fn machine_code_grows_in_step_with_the_program() -> Outcome {
    let (load_r0, square, add) = (0x1079, 0x002f, 0x1_0000_0007);
    let exit_if_r2_is = |value: u64| [value << 32 | 0x1_0255, 0x95];
    let code = [load_r0, 0x8_1279].into_iter().chain([square, add].repeat(200));
    let code = code.chain((0..200).flat_map(exit_if_r2_is)).chain([0xb7, 0x95]).collect();
    let program = Program::validate(&Image { code, sections: vec![] }, INTERFACE).unwrap();
    assert!(Compiled::new(program.clone()).unwrap().code_bytes() < 32 * program.instructions());
    Ok(())
}

fn a_damaged_object_is_refused_or_runs_safely() -> Outcome {
    let object = shipped_object("runs_get");
    let file = file_of(&[1; 4096]);
    assert!(Function::link(b"#!/bin/sh").unwrap_err().to_string().contains("clang -target bpf"));
    check(1000, vec((0..object.len(), any::<u8>()), 1..20), |changes| {
        let mut object = object.clone();
        changes.into_iter().for_each(|(at, byte)| object[at] = byte);
        let Ok(function) = Function::link(&object) else { return };
        let image = function.image().unwrap();
        assert_eq!(Image::decode(&image.encode()).as_ref(), Ok(image));
        let mut chain = Chain::new(function.program());
        chain.start(Read { offset: 0, len: 512 }, 0).unwrap();
        let read =
            |_, buffer: &mut [u8], at| std::os::unix::fs::FileExt::read_at(&file, buffer, at);
        assert!(chain.finish(&Interpreter::new(function.program().clone()), read).is_ok());
    });
    Ok(())
}

fn an_absurd_section_size_is_an_error() -> Outcome {
    let object = shipped_object("runs_get");
    let field = |at: usize| usize::from(u16::from_le_bytes([object[at], object[at + 1]]));
    // `e_shoff` and `e_shnum`. A section header has 64 bytes, and its `sh_size` is at 32.
    let (table, sections) = (field(40), field(60));
    let mut refused = 0;
    for header in (1..sections).map(|index| table + 64 * index) {
        for size in [1u64 << 31, 1 << 32, 1 << 46, u64::MAX] {
            let mut object = object.clone();
            object[header + 32..][..8].copy_from_slice(&size.to_le_bytes());
            assert!(Function::link(&object).is_err() && Function::link_in_kernel(&object).is_err());
            refused += 1;
        }
    }
    assert!(refused > 40);
    Ok(())
}

fn what_a_memory_function_wrote_is_gone_in_the_next_chain() -> Outcome {
    let source = "BYWAY_CHAIN(test, chain) {
            memset(chain->scratch, 1, chain->data[0] * 4096);
            return byway_done(chain, 4096);
        }";
    let program = Function::link(&compile(&[], source)?).unwrap().program().clone();
    let compiled = Compiled::new(program.clone()).unwrap();
    for engine in [&compiled as &dyn Engine, &Interpreter::new(program.clone())] {
        let mut chain = Chain::new(&program);
        for byte in [1, 0] {
            chain.start(Read { offset: 0, len: 1 }, 0).unwrap();
            let result = chain.finish(engine, |_, mut buffer, _| buffer.write(&[byte]));
            assert_eq!(result.unwrap(), Ok(&[byte; 4096][..]));
        }
    }
    Ok(())
}
