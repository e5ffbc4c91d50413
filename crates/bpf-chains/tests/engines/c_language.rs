//! What C compiles to either runs right or is refused by name.

use byway_bpf_chains::Function;

use crate::support::*;

tests![
    initial_values_can_be_addresses,
    what_cannot_run_is_refused_by_name,
    an_unoptimised_build_is_refused,
    a_frame_that_clang_does_not_see_overrun_is_refused,
    local_variables_keep_their_alignment,
    unreachable_code_links_and_is_a_fault_if_reached,
    memory_functions_work_at_any_length("-O0"),
    memory_functions_work_at_any_length("-O2"),
    memory_functions_stay_in_bounds,
    a_program_may_bring_its_own_memory_functions,
    the_kernel_runs_memory_functions_and_refuses_pointers,
];

const LEVELS: [&str; 3] = ["-O0", "-O2", "-Os"];

fn link(flags: &[&str], source: &str) -> Outcome<Function> {
    Ok(Function::link(&compile(flags, source)?).unwrap())
}

/// The outcome on which both engines agree.
fn outcome(function: &Function, file: &[u8], input: &[u64]) -> Result<Vec<u8>, String> {
    let [(_, compiled), (_, interpreted)] = run_in_each_engine(function, file, input);
    assert_eq!(compiled, interpreted);
    compiled
}

const POINTER_TABLE: &str = r#"const char *magics[] = { "SQLi", "PAR1", "QFI", 0 };
    static __u8 kinds[8], *last = &kinds[7], *const before = kinds - 1;
    extern struct byway_chain byway_context;
    __u8 *result = byway_context.scratch + 1;
    BYWAY_CHAIN(kind, chain) {
        for (int i = 0; magics[i]; i++)
            if (magics[i][0] == chain->data[0]) *last = i + 1;
        chain->scratch[0] = kinds[7];
        *result++ = before[8];
        return byway_done(chain, result - chain->scratch);
    }"#;

fn initial_values_can_be_addresses() -> Outcome {
    for level in LEVELS {
        let function = link(&[level], POINTER_TABLE)?;
        assert_eq!(outcome(&function, b"PAR1", &[]), Ok(vec![2, 2]));
        // The second chain reuses the arena of the first, which moved `result`.
        assert_eq!(run(&function, b"QFI", &[]), Ok(vec![3, 3]));
        assert_eq!(run(&function, b"none", &[]), Ok(vec![0, 0]));
    }
    Ok(())
}

fn an_unoptimised_build_is_refused() -> Outcome {
    need_tool("clang")?;
    // With `-O0 -mcpu=v4`, clang 19 loses the sign.
    let source = "static const union { __u64 word; signed char bytes[8]; } value = { 0x8000 };
        static long second(void) { return value.bytes[1]; }
        BYWAY_CHAIN(sign, chain) { *(long *)chain->scratch = second(); return byway_done(chain, 8); }";
    let messages = try_compile("clang", &["-UBYWAY_ALLOW_O0", "-O0"], source).unwrap_err();
    assert!(messages.contains("compile with -O2"), "{messages}");
    let function = link(&["-UBYWAY_ALLOW_O0", "-O1"], source)?;
    assert_eq!(outcome(&function, b"x", &[]), Ok((-128i64).to_le_bytes().into()));
    Ok(())
}

fn what_cannot_run_is_refused_by_name() -> Outcome {
    for (definitions, expression, name) in [
        ("extern int elsewhere;", "elsewhere", "\"elsewhere\""),
        ("extern int absent __attribute__((weak));", "!&absent", "\"absent\""),
        ("extern int elsewhere; int *p = &elsewhere;", "*p", "\"elsewhere\""),
        ("", "__builtin_strlen((char *)chain->data)", "\"strlen\""),
        ("static int one(void) { return 1; } int (*p)(void) = one;", "p()", "address of \"one\""),
        (
            "volatile int x; __attribute__((constructor)) void set(void) { x = 1; }",
            "x",
            "constructor",
        ),
        ("char page[8] __attribute__((aligned(4096)));", "page[0]", "aligned to 4096"),
        ("char huge[1ULL << 40];", "huge[chain->hop]", "over 32768 bytes"),
        ("char a[20000], b[20000] = { 1 };", "a[0] + b[0]", "over 32768 bytes"),
        ("int table __attribute__((section(\".maps\")));", "table", "map \"table\""),
        (
            "int f(int n) { return n < 2 ? n : f(n - 1) ^ f(n - 2) * 3; }",
            "f(chain->hop)",
            "recurses",
        ),
    ] {
        let source = format!("{definitions}\nBYWAY_CHAIN(test, chain) {{ return {expression}; }}");
        let error = Function::link(&compile(&[], &source)?).expect_err(&source).to_string();
        assert!(error.contains(name), "{source}: {error}");
    }
    Ok(())
}

fn a_frame_that_clang_does_not_see_overrun_is_refused() -> Outcome {
    let source = |bytes: u64| {
        format!(
            "static __attribute__((noinline)) int zero(__u64 n) {{
                volatile __u8 own[200];
                for (int i = 0; i < 200; i++) own[i] = 0;
                return own[n % 200];
            }}
            BYWAY_CHAIN(test, chain) {{
                volatile __u8 digits[{bytes}], *p = digits + {bytes};
                __u64 n = *(__u64 *)chain->scratch, sum = 0;
                for (__u64 i = 0; i < n; i++) *--p = 1;
                for (sum = zero(n); n--;) sum += *p++;
                *(__u64 *)chain->scratch = sum;
                return byway_done(chain, 8);
            }}"
        )
    };
    let fits = link(&["-g"], &source(500))?;
    assert_eq!(outcome(&fits, b"", &[500]), Ok(500u64.to_le_bytes().into()));
    for bytes in [513, 700, 30_000] {
        for version in ["-gdwarf-4", "-gdwarf-5"] {
            let error = Function::link(&compile(&[version], &source(bytes))?).unwrap_err();
            assert!(error.to_string().contains("\"digits\" is in a stack frame of"), "{error}");
        }
    }
    let without_dwarf = link(&[], &source(700))?;
    let error = outcome(&without_dwarf, b"", &[700]).unwrap_err();
    assert!(error.contains("overruns its function's stack frame"), "{error}");
    Ok(())
}

fn local_variables_keep_their_alignment() -> Outcome {
    let source = "char variable[8];
        BYWAY_CHAIN(test, chain) {
            _Alignas(256) char local[8];
            volatile __u64 address = (__u64)local;
            chain->scratch[0] = address + variable[0];
            return byway_done(chain, 1);
        }";
    assert_eq!(outcome(&link(&["-g"], source)?, b"", &[]), Ok(vec![0]));
    Ok(())
}

fn unreachable_code_links_and_is_a_fault_if_reached() -> Outcome {
    let source = "__attribute__((noreturn)) void abort(void);
        BYWAY_CHAIN(test, chain) {
            if (chain->data[0] == 'a') abort();
            if (chain->data[0] == 'u') __builtin_unreachable();
            return byway_done(chain, 0);
        }";
    for level in LEVELS {
        let function = link(&[level], source)?;
        assert_eq!(outcome(&function, b"x", &[]), Ok(vec![]));
        assert!(outcome(&function, b"a", &[]).unwrap_err().contains("aborts"));
    }
    Ok(())
}

/// Calls one of the four, with the offsets and length that the input gives.
const MEMORY_FUNCTIONS: &str = "static __u8 buffer[30000];
    BYWAY_CHAIN(test, chain) {
        __u64 *input = (void *)chain->scratch, a = input[1], b = input[2], len = input[3], hash = 0;
        memcpy(buffer, chain->data, sizeof(buffer));
        if (*input == 0) memcpy(buffer + a, chain->data + b, len);
        if (*input == 1) memmove(buffer + a, buffer + b, len);
        if (*input == 2) memset(buffer + a, b, len);
        if (*input == 3) hash = memcmp(buffer + a, chain->data + b, len);
        if (*input == 4) memset(chain->data + a, b, len);
        while (*input == 5) memset(buffer, 0, len);
        for (int i = 0; i < sizeof(buffer); i += 8) hash = hash * 31 + *(__u64 *)(buffer + i);
        *input = hash;
        return byway_done(chain, 8);
    }";

fn memory_functions_work_at_any_length(level: &str) -> Outcome {
    let function = link(&[level], MEMORY_FUNCTIONS)?;
    // It repeats every 256 bytes, but for one byte, so that long comparisons are close.
    let mut file: Vec<_> = (0..30_000u32).map(|n| (n * 77) as u8).collect();
    file[20_000] ^= 0x80;
    for len in [0, 1, 7, 8, 9, 255, 4097, 29_000] {
        for (which, a, b) in
            (0..4).flat_map(|which| [(which, 3, 259), (which, 261, 5), (which, 1, 0)])
        {
            let (mut model, mut hash) = (file.clone(), 0);
            match which {
                0 | 1 => model.copy_within(b..b + len, a),
                2 => model[a..a + len].fill(b as u8),
                _ => hash = file[a..a + len].cmp(&file[b..b + len]) as u64,
            }
            for word in model.as_chunks().0 {
                hash = hash.wrapping_mul(31).wrapping_add(u64::from_le_bytes(*word));
            }
            let input = [which, a, b, len].map(|number| number as u64);
            assert_eq!(
                outcome(&function, &file, &input),
                Ok(hash.to_le_bytes().into()),
                "{input:?}"
            );
        }
    }
    Ok(())
}

fn memory_functions_stay_in_bounds() -> Outcome {
    let function = link(&[], MEMORY_FUNCTIONS)?;
    let run = |input: [u64; 4]| outcome(&function, b"", &input);
    assert!(run([0, 0, 65_535, 1]).is_ok());
    assert!(run([1, 1 << 40, 1 << 40, 0]).is_ok());
    for (input, fault) in [
        ([0, 0, 65_535, 2], "reads outside"),
        ([0, 0, 0, u64::MAX], "writes outside"),
        ([1, 1 << 40, 0, 1], "writes outside"),
        ([1, 0, -100_000i64 as u64, 1], "reads outside"),
        ([2, 0, 0, 40_000], "writes outside"),
        ([3, 0, 0, 65_537], "reads outside"),
        ([4, 0, 0, 1], "writes outside"),
        ([5, 0, 0, 30_000], "out of fuel"),
    ] {
        assert!(run(input).unwrap_err().contains(fault), "{input:?}: {:?}", run(input));
    }
    Ok(())
}

/// These compile without `-ffreestanding`, which [`compile`] does not pass.
fn a_program_may_bring_its_own_memory_functions() -> Outcome {
    for definitions in [
        "",
        "#define memcpy __builtin_memcpy",
        "void *memcpy(void *, const void *, unsigned long);",
        "static void memcpy(void *to, const void *from, int len) {
            while (len--) ((volatile char *)to)[len] = ((const char *)from)[len];
        }",
    ] {
        let source = format!(
            "{definitions}
            BYWAY_CHAIN(test, chain) {{
                __u64 len = chain->data_len;
                memcpy(chain->scratch, chain->data, chain->data_len);
                for (__u64 i = 0; i < len; i++) chain->scratch[len + i] = '.';
                return byway_done(chain, 2 * len);
            }}"
        );
        assert_eq!(outcome(&link(&[], &source)?, b"abc", &[]), Ok(b"abc...".into()));
    }
    Ok(())
}

fn the_kernel_runs_memory_functions_and_refuses_pointers() -> Outcome {
    need_kernel()?;
    let source = "BYWAY_CHAIN(test, chain) {
            __u64 len = chain->data_len & 7;
            memset(chain->scratch, '.', 40);
            memcpy(chain->scratch + 1, chain->data, len);
            chain->scratch[0] = '1' + memcmp(chain->data, chain->data + 1, len);
            return byway_done(chain, 6);
        }";
    let function = Function::link_in_kernel(&compile(&["-g"], source)?).unwrap();
    assert_eq!(run(&function, b"abc", &[]), Ok(b"0abc..".into()));
    let error = Function::link_in_kernel(&compile(&[], POINTER_TABLE)?).unwrap_err();
    assert!(error.to_string().contains("cannot be an address"), "{error}");
    Ok(())
}
