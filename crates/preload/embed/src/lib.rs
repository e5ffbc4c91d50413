//! Puts the preload library inside a program, since `cargo install` copies only programs.
//!
//! Cargo builds a dependency's shared library beside its rlib, before it builds a program that
//! depends on it, but stable Cargo names it to no one. A macro runs inside the compiler, and so can
//! find the rlib among the compiler's arguments. If it cannot, the build fails.

use proc_macro::{Delimiter, Group, Literal, TokenStream, TokenTree};

/// Expands to `(bytes, checksum)` of the shared library of `byway-preload`, a dependency of the
/// program that is being compiled. There are no bytes if the program is only checked or documented.
#[proc_macro]
pub fn library(_: TokenStream) -> TokenStream {
    let arguments = std::env::args_os().map(|argument| argument.to_string_lossy().into_owned());
    let bytes = read_library(&arguments.collect::<Vec<_>>())
        .unwrap_or_else(|error| panic!("cannot embed the preload library: {error}"));
    let checksum = u64::from(crc32fast::hash(&bytes)) << 32 | bytes.len() as u64;
    let mut pair = TokenStream::from(TokenTree::from(Literal::byte_string(&bytes)));
    pair.extend(format!(", {checksum}").parse::<TokenStream>());
    TokenTree::from(Group::new(Delimiter::Parenthesis, pair)).into()
}

fn read_library(arguments: &[String]) -> Result<Vec<u8>, String> {
    let paths = || arguments.iter().filter_map(|argument| argument.strip_prefix("byway_preload="));
    let links = arguments.iter().any(|it| it.starts_with("--emit=") && it.contains("link"));
    match paths().find_map(|path| path.strip_suffix(".rlib")) {
        Some(stem) => {
            std::fs::read(format!("{stem}.so")).map_err(|error| format!("{stem}.so: {error}"))
        }
        None if !links && paths().any(|path| path.ends_with(".rmeta")) => Ok(Vec::new()),
        None => Err("the compiler's arguments name no rlib of byway-preload".into()),
    }
}

#[cfg(test)]
mod tests {
    use super::read_library;

    #[test]
    fn only_a_check_may_go_without_the_library() {
        let read =
            |line: &str| read_library(&line.split(' ').map(String::from).collect::<Vec<_>>());
        assert_eq!(read("--emit=metadata --extern byway_preload=lib.rmeta"), Ok(Vec::new()));
        for line in [
            "@arguments",
            "--emit=dep-info,link --extern byway_preload=lib.rmeta",
            "--emit=dep-info,link --extern byway_preload=missing.rlib",
        ] {
            assert!(read(line).is_err(), "{line}");
        }
    }
}
