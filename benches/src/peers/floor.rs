//! The floor for a device on another core: two threads, a ring and one copy, with no checks.
#![allow(unsafe_code, reason = "two threads share buffers")]

use std::hint::spin_loop;
use std::rc::Rc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use anyhow::Result;
use memmap2::MmapRaw;

use crate::load::{Cursor, Load, Ring, drive};
use crate::{Contender, Lab, SelfTimed, data};

const ENTRIES: usize = 256;
const LINE: usize = 64;

/// The memory that the floor's device serves.
pub struct Floor(MmapRaw);

/// A one-way ring of 63-bit values. The top bit changes on each lap and shows that one is new.
#[repr(align(128))]
struct OneWayRing([AtomicU64; ENTRIES]);

impl OneWayRing {
    fn new() -> Self {
        Self([const { AtomicU64::new(0) }; ENTRIES])
    }

    fn phase(position: usize) -> u64 {
        (!(position / ENTRIES) as u64) << 63
    }

    fn put(&self, position: &mut usize, value: u64) {
        // Hands the slot's buffer to the thread whose `take` sees this.
        self.0[*position % ENTRIES].store(value | Self::phase(*position), Ordering::Release);
        *position += 1;
    }

    fn take(&self, position: &mut usize) -> Option<u64> {
        let value = self.0[*position % ENTRIES].load(Ordering::Acquire) ^ Self::phase(*position);
        (value >> 63 == 0).then(|| {
            *position += 1;
            value
        })
    }
}

struct Shared<'a> {
    requests: OneWayRing,
    completions: OneWayRing,
    medium: &'a MmapRaw,
    buffers: &'a MmapRaw,
    load: Load,
    stop: AtomicBool,
}

impl Floor {
    /// `size` bytes of huge pages, shared with the neighbouring cells.
    pub fn get(lab: &mut Lab, size: u64, for_writing: bool) -> Result<Rc<Self>> {
        let make = |_: &mut Lab| Ok(Self(data::buffer(size as usize)?.into()));
        lab.shared(&format!("floor {size} {for_writing}"), make)
    }

    /// The floor for `load`.
    pub fn contender(self: Rc<Self>, load: Load) -> Result<impl Contender> {
        assert!(load.depth <= ENTRIES);
        let buffers = MmapRaw::from(data::buffer(load.len * load.depth)?);
        let mut cursor = Cursor::new(load, self.0.len() as u64);
        Ok(SelfTimed(move |ops, meter| {
            let shared = Shared {
                requests: OneWayRing::new(),
                completions: OneWayRing::new(),
                medium: &self.0,
                buffers: &buffers,
                load,
                stop: AtomicBool::new(false),
            };
            std::thread::scope(|scope| {
                scope.spawn(|| shared.serve());
                let mut client = Client { shared: &shared, queued: Vec::new(), sent: 0, taken: 0 };
                let mut run = |ops| drive(&mut client, &mut cursor, load, load.batch(), ops);
                let sample = run(1).and_then(|()| meter.time(ops, || run(ops)));
                shared.stop.store(true, Ordering::Relaxed);
                sample
            })
        }))
    }
}

impl Shared<'_> {
    /// The block and the buffer of a request: its offset above, its slot in the lowest byte.
    fn addresses(&self, request: u64) -> (*mut u8, *mut u8) {
        let (offset, slot) = ((request >> 8) as usize, request as u8 as usize);
        let block = self.medium.as_mut_ptr().wrapping_add(offset);
        (block, self.buffers.as_mut_ptr().wrapping_add(slot * self.load.len))
    }

    fn serve(&self) {
        let (mut taken, mut sent, len) = (0, 0, self.load.len);
        let mut batch = Vec::with_capacity(16);
        while !self.stop.load(Ordering::Relaxed) {
            batch.extend(std::iter::from_fn(|| self.requests.take(&mut taken)).take(16));
            match batch.len() {
                0 => spin_loop(),
                1 => {}
                _ => batch.iter().for_each(|&request| prefetch(self.addresses(request).0, len)),
            }
            for request in batch.drain(..) {
                let (block, buffer) = self.addresses(request);
                let (from, to) = if self.load.is_write { (buffer, block) } else { (block, buffer) };
                // SAFETY: the cursor keeps blocks inside the medium, which only this thread
                // touches, and the client leaves a slot's buffer alone until it completes.
                unsafe { std::ptr::copy_nonoverlapping(from, to, len) };
                self.completions.put(&mut sent, request & 0xff);
            }
        }
    }
}

/// Starts fetching the head of a block; the hardware follows on by itself.
fn prefetch(block: *const u8, len: usize) {
    for _line in (0..len.min(512)).step_by(LINE).map(|offset| block.wrapping_add(offset)) {
        #[cfg(target_arch = "x86_64")]
        // SAFETY: a prefetch is a hint, valid for any address.
        unsafe {
            std::arch::x86_64::_mm_prefetch(_line.cast(), std::arch::x86_64::_MM_HINT_T0);
        }
    }
}

struct Client<'a> {
    shared: &'a Shared<'a>,
    queued: Vec<u64>,
    sent: usize,
    taken: usize,
}

impl Ring for Client<'_> {
    fn push(&mut self, slot: usize, offset: u64) -> Result<()> {
        self.queued.push(offset << 8 | slot as u64);
        Ok(())
    }

    fn submit(&mut self) -> Result<()> {
        self.queued.drain(..).for_each(|request| self.shared.requests.put(&mut self.sent, request));
        Ok(())
    }

    fn poll(&mut self) -> Result<Option<(usize, usize)>> {
        let slot = self.shared.completions.take(&mut self.taken);
        Ok(slot.map(|slot| (slot as usize, self.shared.load.len)))
    }

    fn wait(&mut self) -> Result<(usize, usize)> {
        self.submit()?;
        loop {
            if let Some(done) = self.poll()? {
                return Ok(done);
            }
            spin_loop();
        }
    }

    fn buffer(&self, slot: usize) -> &[u8] {
        let (_, buffer) = self.shared.addresses(slot as u64);
        // SAFETY: `drive`, the only caller, asks for a slot of the load that has completed, so the
        // range is inside the buffers and the device has finished with it.
        unsafe { std::slice::from_raw_parts(buffer, self.shared.load.len) }
    }
}
