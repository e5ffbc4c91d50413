//! A plugin for the BPF conformance suite: memory as hex in the first argument, a program as hex on
//! standard input, and r0 in hex on standard output.

use std::error::Error;
use std::process::ExitCode;

use byway_bpf_chains::{Arena, Compiled, Engine, Image, Interface, Program};

fn bytes(text: &str) -> Result<Vec<u8>, hex::FromHexError> {
    hex::decode(text.split_whitespace().collect::<String>())
}

fn run() -> Result<u64, Box<dyn Error>> {
    let memory = bytes(&std::env::args().nth(1).unwrap_or_default())?;
    let image = Image::from_code(&bytes(&std::io::read_to_string(std::io::stdin())?)?)?;
    let interface =
        Interface { context_bytes: memory.len(), writable_bytes: memory.len(), max_data_bytes: 0 };
    let program = Program::validate(&image, interface)?;
    let mut arena = Arena::new(&program);
    arena.context_mut().copy_from_slice(&memory);
    Ok(Compiled::new(program)?.run(&mut arena, 100_000_000)?.value)
}

fn main() -> ExitCode {
    match run() {
        Ok(r0) => println!("{r0:x}"),
        Err(error) => {
            eprintln!("conformance: {error}");
            return ExitCode::FAILURE;
        }
    }
    ExitCode::SUCCESS
}
