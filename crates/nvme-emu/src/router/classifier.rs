//! A disk's BPF classifier, compiled, with its maps.

use std::io;
use std::ops::Range;

use byway_bpf_chains::{Arena, Compiled, Engine, Image, Interface, Program};
use byway_nvme::notify::{CACHE_SECTION, CLASSIFIER_DATA, Context};
use zerocopy::{FromBytes, IntoBytes};

/// Bounds one call, so that a classifier that loops delays its poller by microseconds.
const FUEL: u32 = 16384;

pub struct Classifier {
    code: Compiled,
    arena: Arena,
    cache: Range<usize>,
}

impl Classifier {
    /// Validates and compiles an untrusted image.
    pub fn new(image: &[u8]) -> io::Result<Self> {
        let interface = Interface {
            context_bytes: size_of::<Context>(),
            writable_bytes: Context::WRITABLE,
            max_data_bytes: CLASSIFIER_DATA,
        };
        let program = Image::decode(image).and_then(|image| Program::validate(&image, interface));
        let program = program.map_err(|error| {
            io::Error::new(
                io::ErrorKind::InvalidInput,
                format!("the classifier is invalid: {error}"),
            )
        })?;
        Ok(Self {
            arena: Arena::new(&program),
            cache: program.section(CACHE_SECTION).unwrap_or_default(),
            code: Compiled::new(program).map_err(io::Error::other)?,
        })
    }

    /// Returns the verdict, or `None` if the program faulted or returned something else.
    #[inline]
    pub fn run(&mut self, context: &mut Context) -> Option<u8> {
        context.write_to(self.arena.context_mut()).ok()?;
        let exit = self.code.run(&mut self.arena, FUEL).ok()?;
        *context = Context::read_from_bytes(self.arena.context()).ok()?;
        // An `int` says nothing of the register's upper half.
        u8::try_from(exit.value as u32).ok()
    }

    pub fn clear_cache(&mut self) {
        self.arena.data_mut()[self.cache.clone()].fill(0);
    }
}

impl std::fmt::Debug for Classifier {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        out.debug_struct("Classifier").finish_non_exhaustive()
    }
}
