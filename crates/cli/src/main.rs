//! The `byway` command. Each subcommand is a module with its `Args` and its `run`.

/// `println!` that returns an error, where that would panic, once the reader has gone.
macro_rules! say {
    ($($text:tt)*) => {
        std::io::Write::write_fmt(&mut std::io::stdout(), format_args!("{}\n", format_args!($($text)*)))
    };
}

mod bench;
mod bpf;
mod daemon;
mod demo;
mod doctor;
mod drive;
mod generate;
mod image;
mod kv;
mod live;
mod reload;
mod run;
mod serve;
mod size;
mod status;
mod time;
mod top;
mod volume;

use std::io::{self, Write};
use std::process::ExitCode;

use byway_volume::interrupt;
use clap::error::ErrorKind;
use clap::{Parser, Subcommand};

/// Read and write ext4 and XFS files with no system call per I/O
#[derive(Parser)]
#[command(name = "byway", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Show Byway at work on a temporary volume
    Demo,
    /// Check what this host offers and lacks, or what will be direct in a folder
    Doctor(doctor::Args),
    /// Make, grow, remove, pause or resume a volume
    #[command(subcommand)]
    Volume(volume::Args),
    /// Run the daemon, in the foreground
    Serve(serve::Args),
    /// Have the daemon read its settings file again
    Reload(reload::Args),
    /// Show the daemon's volumes, clients and files
    Status(status::Args),
    /// Watch operations, bandwidth and latency, by client and by file
    Top(top::Args),
    /// Make, inspect, snapshot, mirror or serve a virtual disk
    #[command(subcommand)]
    Disk(image::Args),
    /// Create or query a B+-tree database, with chained lookups
    #[command(subcommand)]
    Kv(kv::Args),
    /// Check or try a storage function
    #[command(subcommand)]
    Bpf(bpf::Args),
    /// Run an unmodified program, with its busy files on Byway
    Run(run::Args),
    /// Measure Byway beside the kernel and SPDK
    Bench(bench::Args),
    /// Write man pages or shell completions
    #[command(subcommand)]
    Generate(generate::Args),
}

fn run(command: Command) -> anyhow::Result<()> {
    match command {
        Command::Demo => demo::run(),
        Command::Doctor(args) => doctor::run(args),
        Command::Volume(args) => volume::run(args),
        Command::Serve(args) => serve::run(args),
        Command::Reload(args) => reload::run(args),
        Command::Status(args) => status::run(args),
        Command::Disk(args) => image::run(args),
        Command::Kv(args) => kv::run(args),
        Command::Bpf(args) => bpf::run(args),
        Command::Run(args) => run::run(args),
        Command::Top(args) => top::run(args),
        Command::Bench(args) => bench::run(args),
        Command::Generate(args) => generate::run(args),
    }
}

fn main() -> ExitCode {
    byway_kernel_shim::be_gate_if_asked();
    bench::be_child_if_asked();
    let cli = match Cli::try_parse() {
        Ok(cli) => cli,
        Err(error) if is_mistake(&error) => return fail(2, &in_one_line(&error)),
        Err(help) => help.exit(),
    };
    let Err(error) = run(cli.command) else { return ExitCode::SUCCESS };
    let kind = error.downcast_ref::<io::Error>().map(io::Error::kind);
    // The statuses that a shell gives to a death by SIGPIPE and by SIGINT.
    if kind == Some(io::ErrorKind::BrokenPipe) && error.chain().count() == 1 {
        return ExitCode::from(141);
    }
    // Ctrl-C can also kill a child that is just being started, which shows as some other error.
    fail(if interrupt::check().is_err() { 130 } else { 1 }, &format!("{error:#}"))
}

fn fail(status: u8, message: &str) -> ExitCode {
    let _ = writeln!(io::stderr(), "byway: {}", printable(message));
    ExitCode::from(status)
}

fn is_mistake(error: &clap::Error) -> bool {
    error.use_stderr() && error.kind() != ErrorKind::DisplayHelpOnMissingArgumentOrSubcommand
}

/// clap's message and tips, without its usage summary.
fn in_one_line(error: &clap::Error) -> String {
    let text = error.to_string();
    let paragraphs =
        text.split("\n\n").filter(|p| !p.starts_with("Usage:") && !p.starts_with("For"));
    let parts: Vec<String> =
        paragraphs.map(|p| p.split_whitespace().collect::<Vec<_>>().join(" ")).collect();
    format!("{}; see --help", parts.join("; ").trim_start_matches("error: "))
}

/// Escapes what would move the cursor or reorder text, so that a file name cannot forge output.
fn printable(text: &str) -> String {
    let is_plain = |c: char| "\\'\"".contains(c) || format!("a{c}").escape_debug().count() == 2;
    text.chars()
        .map(|c| if is_plain(c) { c.into() } else { c.escape_debug().to_string() })
        .collect()
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    use super::*;

    #[test]
    fn the_arguments_are_consistent() {
        Cli::command().debug_assert();
    }

    #[test]
    fn control_characters_are_escaped_and_the_rest_is_kept() {
        assert_eq!(printable("a\n\x1b[2J\u{202e}"), r"a\n\u{1b}[2J\u{202e}");
        assert_eq!(printable("\"nai\u{308}ve\" 文件"), "\"nai\u{308}ve\" 文件");
    }
}
