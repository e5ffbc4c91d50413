//! What `byway run` and the library that it preloads tell each other: [`Settings`] go down through
//! the environment, and [`Statistics`] come back through a mapped file.

mod statistics;

use std::ffi::{CStr, OsString};
use std::path::Path;

use serde::{Deserialize, Serialize};
pub use statistics::{Counts, FileStatistics, RecordId, Route, Statistics};

/// The environment variable that holds the encoded [`Settings`].
pub const VARIABLE: &CStr = c"BYWAY_PRELOAD";
/// What lets a program that was built with AddressSanitizer start.
pub const ASAN_OPTION: &CStr = c"verify_asan_link_order=0";
const VERSION: u32 = 2;

/// A volume that the daemon serves.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Volume {
    /// Its `st_dev`.
    pub device: u64,
    /// Whether its medium is as quick as the page cache.
    pub is_in_memory: bool,
    /// The read cache's budget.
    pub cache_size: u64,
}

/// How to treat a program and its descendants.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Settings {
    /// The daemon's socket, as an absolute path.
    pub socket: OsString,
    /// The volumes that it served when the program started.
    pub volumes: Vec<Volume>,
    /// If there are any, only files that match one may move.
    pub include: Vec<String>,
    /// Files that match one never move.
    pub exclude: Vec<String>,
    /// Move each file after its first read or write, gain or not.
    pub eager: bool,
    /// Do not look for system calls in the program's code.
    pub assume_libc: bool,
    /// The file of the [`Statistics`], if they are kept.
    pub statistics: Option<OsString>,
}

impl Settings {
    /// The value for [`VARIABLE`].
    pub fn encode(&self) -> String {
        hex::encode(postcard::to_stdvec(&(VERSION, self)).expect("settings are plain data"))
    }

    /// Undoes [`encode`](Self::encode).
    pub fn decode(text: &[u8]) -> Option<Self> {
        let (version, settings): (u32, Self) =
            postcard::from_bytes(&hex::decode(text).ok()?).ok()?;
        (version == VERSION).then_some(settings)
    }

    /// Whether the patterns let the file at `path` move. A pattern with no slash is for the name of
    /// the file or of any folder above it, and one with a slash is for the whole path of either.
    pub fn chooses(&self, path: &Path) -> bool {
        let options = glob::MatchOptions { require_literal_separator: true, ..Default::default() };
        let matches = |text: &String| {
            let Ok(pattern) = glob::Pattern::new(text) else { return false };
            path.ancestors().any(|path| {
                let part =
                    if text.contains('/') { Some(path.as_os_str()) } else { path.file_name() };
                part.is_some_and(|part| pattern.matches_with(&part.to_string_lossy(), options))
            })
        };
        (self.include.is_empty() || self.include.iter().any(matches))
            && !self.exclude.iter().any(matches)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn settings_survive_the_environment() {
        let settings = Settings { socket: "/a b/\n".into(), eager: true, ..Settings::default() };
        assert_eq!(Settings::decode(settings.encode().as_bytes()), Some(settings));
        assert_eq!(Settings::decode(b"03"), None);
    }

    #[test]
    fn patterns_match_names_folders_and_paths() {
        let include = ["*.sst", "/v/one/*.wt", "/v/all"].map(String::from).into();
        let settings = Settings { include, exclude: vec!["old".into()], ..Settings::default() };
        for path in ["/v/db/1.sst", "/v/one/a.wt", "/v/all/x/y"] {
            assert!(settings.chooses(Path::new(path)), "{path}");
        }
        for path in ["/v/db/1.log", "/v/one/two/a.wt", "/v/old/1.sst", "/v/allow"] {
            assert!(!settings.chooses(Path::new(path)), "{path}");
        }
    }
}
