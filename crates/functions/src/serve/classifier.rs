//! BPF classifiers, linked and checked before the daemon sees them.

use std::io;

use byway_bpf_chains::{Interface, Linked};
use byway_nvme::notify::{CLASSIFIER_DATA, Context};

use crate::function::refused;

/// A BPF program that decides where each of a disk's requests goes.
#[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
pub struct Classifier(pub(super) Vec<u8>);

impl Classifier {
    /// The C header that classifiers include as `byway_classifier.h`.
    pub const HEADER: &str = include_str!("../../include/byway_classifier.h");

    /// Links an object that `clang -target bpf` made.
    pub fn new(object: &[u8]) -> io::Result<Self> {
        let interface = Interface {
            context_bytes: size_of::<Context>(),
            writable_bytes: Context::WRITABLE,
            max_data_bytes: CLASSIFIER_DATA,
        };
        let image =
            Linked::new(object, interface).map_err(|error| refused(error.to_string()))?.image;
        byway_bpf_chains::Program::validate(&image, interface)
            .map_err(|error| refused(error.to_string()))?;
        Ok(Self(image.encode()))
    }

    /// The one that suits every disk. It asks the function where each chunk is, and caches the answers.
    pub fn cache() -> Self {
        Self::new(include_bytes!("../../classifiers/cache.o")).expect("a shipped classifier links")
    }

    /// The one that sends everything to the same place in the disk's file. It suits only raw disks.
    pub fn pass_through() -> Self {
        Self::new(include_bytes!("../../classifiers/pass.o")).expect("a shipped classifier links")
    }
}
