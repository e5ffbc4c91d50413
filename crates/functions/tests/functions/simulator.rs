//! Media that tell written sectors from durable ones, and can lose power or fail.

use std::io;
use std::sync::{Arc, Mutex, MutexGuard};

use byway_functions::{Address, Extent, Function, Place};

use crate::support::Random;

#[derive(Default)]
pub struct Medium {
    pub cached: Vec<u8>,
    durable: Vec<u8>,
    /// Each version of a sector since the last flush.
    unflushed: Vec<(usize, Vec<u8>)>,
    pub broken: bool,
    pub bytes_read: u64,
}

#[derive(Default)]
pub struct Storage {
    pub media: Vec<Medium>,
    /// How many more writes, flushes and resizes happen before everything stops.
    pub operations_left: Option<u32>,
}

/// A machine's media, which lose power together.
#[derive(Clone, Default)]
pub struct Machine(Arc<Mutex<Storage>>);

impl Machine {
    pub fn with(media: Vec<Vec<u8>>) -> Self {
        let media = media.into_iter().map(|bytes| Medium {
            cached: bytes.clone(),
            durable: bytes,
            ..Medium::default()
        });
        Self(Arc::new(Mutex::new(Storage { media: media.collect(), operations_left: None })))
    }

    pub fn lock(&self) -> MutexGuard<'_, Storage> {
        self.0.lock().unwrap()
    }

    pub fn disk(&self, number: usize) -> Box<dyn Function> {
        Box::new(Handle(self.clone(), number))
    }

    /// Keeps a random subset of the unflushed sectors, and the old or the new size.
    pub fn cut_power(&self, random: &mut Random) {
        for medium in &mut self.lock().media {
            if random.below(2) == 0 {
                medium.durable.resize(medium.cached.len(), 0);
            }
            for (offset, sector) in medium.unflushed.drain(..).filter(|_| random.below(2) == 0) {
                if let Some(target) = medium.durable.get_mut(offset..offset + sector.len()) {
                    target.copy_from_slice(&sector);
                }
            }
            medium.cached = medium.durable.clone();
        }
    }
}

struct Handle(Machine, usize);

impl Handle {
    fn change(&self, change: impl FnOnce(&mut Medium)) -> io::Result<()> {
        let mut storage = self.0.lock();
        if storage.operations_left == Some(0) || storage.media[self.1].broken {
            return Err(io::Error::other("simulated failure"));
        }
        storage.operations_left = storage.operations_left.map(|left| left - 1);
        change(&mut storage.media[self.1]);
        Ok(())
    }
}

impl Function for Handle {
    fn size(&self) -> u64 {
        self.0.lock().media[self.1].cached.len() as u64
    }

    fn read(&mut self, buf: &mut [u8], offset: u64) -> io::Result<()> {
        let medium = &mut self.0.lock().media[self.1];
        if medium.broken {
            return Err(io::Error::other("simulated failure"));
        }
        medium.bytes_read += buf.len() as u64;
        buf.copy_from_slice(&medium.cached[offset as usize..][..buf.len()]);
        Ok(())
    }

    fn write(&mut self, data: &[u8], offset: u64) -> io::Result<()> {
        let offset = offset as usize;
        self.change(|medium| {
            medium.cached[offset..][..data.len()].copy_from_slice(data);
            for start in (offset / 512 * 512..offset + data.len()).step_by(512) {
                let end = medium.cached.len().min(start + 512);
                medium.unflushed.push((start, medium.cached[start..end].to_vec()));
            }
        })
    }

    fn below(&mut self) -> Option<&mut dyn Function> {
        None
    }

    fn flush(&mut self) -> io::Result<()> {
        self.change(|medium| {
            medium.durable.clone_from(&medium.cached);
            medium.unflushed.clear();
        })
    }

    fn resize(&mut self, size: u64) -> io::Result<()> {
        self.change(|medium| medium.cached.resize(size as usize, 0))
    }

    fn locate(&self, offset: u64, _: u64) -> Option<Place> {
        let at = Address { file: self.1 as u16, offset };
        Some(Place::Stored(Extent { at, writable: true, twin: None, coded: false }))
    }
}
