//! Temporary volumes.

use std::ops::Deref;
use std::path::Path;
use std::{fs, io};

use crate::{Spec, Volume, create, destroy};

/// A volume that is destroyed when dropped, with its image unless that was there before.
#[derive(Debug)]
pub struct Scratch(Volume);

impl Scratch {
    /// As [`create`].
    pub fn new(dir: impl AsRef<Path>, spec: &Spec) -> io::Result<Self> {
        create(dir, spec).map(Self)
    }
}

impl From<Volume> for Scratch {
    fn from(volume: Volume) -> Self {
        Self(volume)
    }
}

impl Deref for Scratch {
    type Target = Volume;

    fn deref(&self) -> &Volume {
        &self.0
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        let removed = destroy(&self.dir).and_then(|left| match left.image {
            Some(image) if self.formatted => fs::remove_file(image),
            _ => Ok(()),
        });
        if let Err(error) = removed {
            eprintln!("byway: a temporary volume is left behind: {error}");
        }
    }
}
