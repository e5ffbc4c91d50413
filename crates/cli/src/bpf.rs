//! `byway bpf`: try a storage function, with no daemon.

use std::io::{self, Write};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use anyhow::{Context, Result, anyhow};
use byway_bpf_chains::chain::MAX_RESULT_BYTES;
use byway_bpf_chains::{Compiled, Function, HEADER};

use crate::size;

#[derive(clap::Subcommand)]
pub enum Args {
    /// Print byway.h, the header that storage functions include
    Header,
    /// Link, validate and compile an object
    Check(Object),
    /// Run an object's function on files, and print its result
    Run(Run),
}

#[derive(clap::Args)]
pub struct Object {
    /// The output of `clang -target bpf -O2 -g -ffreestanding -c`
    object: PathBuf,
    /// What runs it
    #[arg(long, value_enum, default_value_t = Engine::Cranelift)]
    engine: Engine,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Engine {
    /// The daemon's engine, which checks every access
    Cranelift,
    /// The kernel, after its verifier; needs CAP_BPF
    Kernel,
}

#[derive(clap::Args)]
pub struct Run {
    #[command(flatten)]
    object: Object,
    /// The files to read, numbered from 0. The first read is of file 0
    #[arg(required = true, value_name = "FILE")]
    files: Vec<PathBuf>,
    /// Where the first read starts
    #[arg(long, default_value = "0", value_parser = size::parse::<u64>)]
    offset: u64,
    /// The length of the first read
    #[arg(long, default_value = "512", value_parser = size::parse::<usize>)]
    len: usize,
    /// The input, as 64-bit numbers
    #[arg(long, value_name = "N,...", value_delimiter = ',')]
    input: Vec<u64>,
    /// The input, as bytes in hex
    #[arg(long, value_name = "HEX", conflicts_with = "input")]
    input_hex: Option<String>,
    /// How to print the result
    #[arg(long, value_enum, default_value_t = Output::Hex)]
    output: Output,
    /// List each read on standard error
    #[arg(long)]
    trace: bool,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Output {
    /// Bytes in hex
    Hex,
    /// 64-bit numbers, one a line
    U64,
    /// The bytes themselves
    Raw,
}

impl Object {
    fn link(&self) -> Result<Function> {
        let path = &self.object;
        let object = std::fs::read(path).with_context(|| format!("cannot read {path:?}"))?;
        // The kernel engine turns a panic in aya's parser into an error, so print only that.
        let hook = std::panic::take_hook();
        std::panic::set_hook(Box::new(|_| {}));
        let function = match self.engine {
            Engine::Cranelift => Function::link(&object),
            Engine::Kernel => Function::link_in_kernel(&object),
        };
        std::panic::set_hook(hook);
        function.with_context(|| format!("{path:?}"))
    }
}

pub fn run(args: Args) -> Result<()> {
    match args {
        Args::Header => io::stdout().write_all(HEADER.as_bytes())?,
        Args::Check(object) => {
            let function = object.link()?;
            Compiled::new(function.program().clone())?;
            let instructions = function.program().instructions();
            say!("{}: valid, {instructions} instructions", function.name())?;
        }
        Args::Run(args) => run_once(&args)?,
    }
    Ok(())
}

fn run_once(args: &Run) -> Result<()> {
    let function = args.object.link()?;
    let open = |path| std::fs::File::open(path).with_context(|| format!("cannot open {path:?}"));
    let files = args.files.iter().map(open).collect::<Result<Vec<_>>>()?;
    let input = match &args.input_hex {
        Some(text) => {
            hex::decode(text.split_whitespace().collect::<String>().trim_start_matches("0x"))
                .map_err(|error| anyhow!("--input-hex takes pairs of hex digits: {error}"))?
        }
        None => args.input.iter().flat_map(|number| number.to_le_bytes()).collect(),
    };
    let mut result = vec![0; MAX_RESULT_BYTES];
    let request = function.request(args.offset, args.len, &input);
    let len = request.run_across(files.len(), &mut result, |file, into, at| {
        let got = files[file].read_at(into, at)?;
        if args.trace {
            let of = if files.len() > 1 { format!(" of file {file}") } else { String::new() };
            writeln!(io::stderr(), "read {} bytes at {at}{of}: got {got}", into.len())?;
        }
        Ok(got)
    })?;
    match args.output {
        Output::Hex => say!("{}", hex::encode(&result[..len]))?,
        Output::U64 => {
            for word in result[..len.next_multiple_of(8)].as_chunks().0 {
                say!("{}", u64::from_le_bytes(*word))?;
            }
        }
        Output::Raw => io::stdout().write_all(&result[..len])?,
    }
    Ok(io::stdout().flush()?)
}
