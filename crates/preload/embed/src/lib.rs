//! Puts the preload library inside a program, since `cargo install` copies only programs.
//!
//! Cargo builds a dependency's shared library beside its rlib, before it builds a program that
//! depends on it, but names it to no one. A macro runs inside the compiler, and so can find the
//! rlib among the compiler's arguments.

use proc_macro::{Delimiter, Group, Literal, TokenStream, TokenTree};

/// Expands to `(bytes, checksum)` of the shared library of `byway-preload`, a dependency of the
/// program that is being compiled. There are no bytes if the program is only being checked.
#[proc_macro]
pub fn library(_: TokenStream) -> TokenStream {
    let path = std::env::args_os().find_map(|argument| {
        let stem = argument.to_str()?.strip_prefix("byway_preload=")?.strip_suffix(".rlib")?;
        Some(format!("{stem}.so"))
    });
    let bytes = path.as_ref().map_or(Vec::new(), |path| {
        std::fs::read(path).unwrap_or_else(|error| panic!("cannot read {path}: {error}"))
    });
    let (words, rest) = bytes.as_chunks();
    let words = words.iter().map(|word| u64::from_le_bytes(*word));
    let checksum = words
        .chain(rest.iter().map(|byte| u64::from(*byte)))
        .fold(0_u64, |sum, word| (sum.rotate_left(29) ^ word).wrapping_mul(0x9e37_79b9_7f4a_7c15));
    let mut pair = TokenStream::from(TokenTree::from(Literal::byte_string(&bytes)));
    pair.extend(format!(", {checksum}").parse::<TokenStream>());
    TokenTree::from(Group::new(Delimiter::Parenthesis, pair)).into()
}
