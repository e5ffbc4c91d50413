//! `byway generate`: man pages and shell completions, from the same text as `--help`.

use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::CommandFactory;

#[derive(clap::Subcommand)]
pub enum Args {
    /// Write a man page for each command
    Man {
        /// The folder to write them in
        dir: PathBuf,
    },
    /// Print a shell's completion script
    Completions {
        /// The shell
        shell: clap_complete::Shell,
    },
}

pub fn run(args: Args) -> Result<()> {
    let mut command = crate::Cli::command();
    match args {
        Args::Man { dir } => std::fs::create_dir_all(&dir)
            .and_then(|()| clap_mangen::generate_to(command, &dir))
            .with_context(|| format!("cannot write in {dir:?}")),
        Args::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut command, "byway", &mut script);
            Ok(say!("{}", String::from_utf8(script)?)?)
        }
    }
}
