//! Builds the example as the manual says to, and runs it.

#[path = "../../bpf-chains/tests/engines/runner.rs"]
mod runner;

fn main() -> std::process::ExitCode {
    runner::main()
}

mod function {
    use std::os::unix::fs::FileExt;
    use std::process::Command;
    use std::sync::Arc;

    use byway_bpf_chains::{Arena, Engine, Exit, Fault, Function, Image, Program, RunChain, chain};

    use crate::runner::{Outcome, Skip, tests};

    tests![
        the_context_has_the_size_that_the_host_expects,
        the_host_understands_files_and_appends,
        the_example_finds_lines,
    ];

    fn the_context_has_the_size_that_the_host_expects() -> Outcome {
        assert_eq!(size_of::<byway_chain::Context>(), chain::INTERFACE.context_bytes);
        assert_eq!(byway_chain::MAX_READS, chain::MAX_READS);
        assert_eq!(byway_chain::MAX_READ_BYTES, chain::MAX_READ_BYTES);
        assert_eq!(byway_chain::SCRATCH_BYTES, chain::SCRATCH_BYTES);
        assert_eq!(byway_chain::MAX_RESULT_BYTES, chain::MAX_RESULT_BYTES);
        assert_eq!(byway_chain::MAX_FILES, chain::MAX_FILES);
        Ok(())
    }

    /// Runs a function natively, on the context of the host's chain.
    struct Native(Arc<Program>, fn(&mut byway_chain::Chain) -> Result<(), i32>);

    impl Engine for Native {
        fn program(&self) -> &Arc<Program> {
            &self.0
        }

        #[allow(unsafe_code, reason = "stands in for the entry point")]
        fn run(&self, arena: &mut Arena, fuel: u32) -> Result<Exit, Fault> {
            // SAFETY: the context is borrowed, has the same size, and is aligned to a cache line.
            let value =
                unsafe { byway_chain::run(arena.context_mut().as_mut_ptr().cast(), self.1) };
            Ok(Exit { value: value as u64, instruction: 0, fuel })
        }
    }

    fn the_host_understands_files_and_appends() -> Outcome {
        let image = Image { code: vec![0x95], sections: vec![] };
        let engine = Native(Program::validate(&image, chain::INTERFACE).unwrap(), |chain| {
            if chain.hop() == 0 {
                chain.append_scratch(1..3);
                chain.read_file(chain.files() - 1, 0, 2);
                chain.read(0, 2);
            } else {
                chain.append_data(1..3);
                chain.done(1);
            }
            Ok(())
        });
        let mut chain = chain::Chain::new(engine.program());
        chain.start_across(3, chain::Read::default(), 3).unwrap().copy_from_slice(b"abc");
        let result = chain.finish(&engine, |file, buffer, _| {
            buffer.fill(b'0' + file as u8);
            Ok(buffer.len())
        });
        assert_eq!(result.unwrap(), Ok(&b"bc20a"[..]));
        Ok(())
    }

    /// What a command prints. If it fails, the test is skipped for want of `what`.
    fn need(what: &str, program: &str, arguments: &[&str]) -> Outcome<String> {
        let output = Command::new(program).args(arguments).env("RUSTUP_AUTO_INSTALL", "0").output();
        let output = output.ok().filter(|output| output.status.success());
        let output = output.ok_or(Skip(format!("{what} is not installed")))?;
        Ok(String::from_utf8_lossy(&output.stdout).trim().into())
    }

    fn build() -> Outcome<Function> {
        let sysroot = need("nightly Rust", "rustc", &["+nightly", "--print", "sysroot"])?;
        need("nightly's rust-src", "test", &["-d", &format!("{sysroot}/lib/rustlib/src/rust")])?;
        need("bpf-linker", "bpf-linker", &["--version"])?;
        let target = concat!(env!("CARGO_TARGET_TMPDIR"), "/chain-example");
        let mut cargo = Command::new("cargo");
        cargo.args(["+nightly", "build", "--release", "--quiet", "--target-dir", target]);
        cargo.current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/example"));
        // These would replace the flags in the example's configuration.
        cargo.env_remove("RUSTFLAGS").env_remove("CARGO_ENCODED_RUSTFLAGS");
        assert!(cargo.status().unwrap().success());
        let object = std::fs::read(format!("{target}/bpfel-unknown-none/release/find")).unwrap();
        Ok(Function::link(&object).unwrap())
    }

    fn the_example_finds_lines() -> Outcome {
        let (function, file) = (build()?, tempfile::tempfile().unwrap());
        let line =
            |n: usize| format!("{}{n}: {}\n", if n % 5 == 1 { "//" } else { "" }, "x".repeat(n));
        let text = (0..400).map(line).collect::<String>() + "the end";
        file.write_all_at(text.as_bytes(), 0).unwrap();
        let find = |start: &str| {
            let mut result = [0; chain::SCRATCH_BYTES];
            let request = function.request(0, result.len(), start.as_bytes());
            let len = file.run_chain(request, &mut result).map_err(|error| error.to_string())?;
            Ok::<_, String>(String::from_utf8_lossy(&result[..len]).into_owned())
        };
        for n in (0..400).step_by(7) {
            let expected = if n % 5 == 1 { String::new() } else { line(n) };
            assert_eq!(find(line(n).trim_end()), Ok(expected));
        }
        assert_eq!(find("the"), Ok("the end".into()));
        assert!(find(&"x".repeat(4096)).unwrap_err().contains("panics"));
        file.write_all_at(&[b'x'; 5000], 0).unwrap();
        assert_eq!(find("the"), Err("find: the program returned 1".into()));
        Ok(())
    }
}
