//! The buffers of an asynchronous queue, what each is doing, and who waits for one.
//!
//! The device only ever sees these buffers, never a caller's, so a future may be dropped or
//! forgotten at any time.

use std::collections::{BTreeMap, HashMap};
use std::task::Waker;

use byway_nvme::memory::{Span, View};
use byway_nvme::spec::Completion;

const SMALL: usize = 16 << 10;
const SMALL_SLOTS: usize = 128;
/// The most that one command moves.
pub const LARGE: usize = 256 << 10;
const LARGE_SLOTS: usize = 16;
pub const DEPTH: usize = SMALL_SLOTS + LARGE_SLOTS;
pub const BYTES: usize = SMALL * SMALL_SLOTS + LARGE * LARGE_SLOTS;

/// An operation's hold on a slot, which it loses if it leaves a result lying while others wait.
#[derive(Clone, Copy, Debug, Default)]
pub struct Claim {
    id: u64,
    pub slot: u16,
}

#[derive(Debug, Default)]
enum State {
    #[default]
    Free,
    InFlight(Option<Waker>),
    /// In flight, for a future that has been dropped.
    Abandoned,
    Done(Completion),
}

#[derive(Debug, Default)]
struct Slot {
    id: u64,
    len: usize,
    state: State,
}

/// The slots of one size.
#[derive(Debug)]
struct Pool {
    free: Vec<u16>,
    in_flight: usize,
    /// By place in line.
    waiting: BTreeMap<u64, Waker>,
}

/// What has become of an operation.
pub enum Progress<T> {
    InFlight,
    Done(T),
    /// The queue closed first.
    Lost,
}

#[derive(Debug)]
pub struct Slots {
    memory: Option<Span>,
    slots: Box<[Slot]>,
    pools: [Pool; 2],
    /// Results that were moved out of their slots.
    evicted: HashMap<u64, (Completion, Vec<u8>)>,
    last_id: u64,
}

#[inline]
fn pool_for(len: usize) -> usize {
    usize::from(len > SMALL)
}

impl Slots {
    /// Slots of which none is free until [`open`](Self::open).
    pub fn new() -> Self {
        Self {
            memory: None,
            slots: (0..DEPTH).map(|_| Slot::default()).collect(),
            pools: [(); 2].map(|()| Pool { free: vec![], in_flight: 0, waiting: BTreeMap::new() }),
            evicted: HashMap::new(),
            last_id: 0,
        }
    }

    /// Takes [`BYTES`] of DMA memory.
    pub fn open(&mut self, memory: Span) {
        self.memory = Some(memory);
        self.pools[0].free.extend((0..SMALL_SLOTS as u16).rev());
        self.pools[1].free.extend((SMALL_SLOTS as u16..DEPTH as u16).rev());
    }

    /// Keeps the results that have come, and gives up on the rest.
    pub fn close(&mut self, wakers: &mut Vec<Waker>) {
        for index in 0..DEPTH {
            self.evict(index);
            if let State::InFlight(waker) = std::mem::take(&mut self.slots[index]).state {
                wakers.extend(waker);
            }
        }
        for pool in &mut self.pools {
            wakers.extend(std::mem::take(&mut pool.waiting).into_values());
            (pool.free, pool.in_flight) = (Vec::new(), 0);
        }
        self.memory = None;
    }

    #[inline]
    pub fn in_flight(&self) -> usize {
        self.pools[0].in_flight + self.pools[1].in_flight
    }

    /// Slots that are in flight or hold a result.
    #[inline]
    pub fn in_use(&self) -> usize {
        DEPTH - self.pools[0].free.len() - self.pools[1].free.len()
    }

    #[inline]
    pub fn has_waiters(&self) -> bool {
        self.pools.iter().any(|pool| !pool.waiting.is_empty())
    }

    /// Takes a slot for `len` bytes, unless none is free or someone is ahead of `place` in line.
    #[inline]
    pub fn claim(&mut self, len: usize, place: Option<u64>) -> Option<Claim> {
        let pool = &mut self.pools[pool_for(len)];
        let first = pool.waiting.first_key_value().map(|(first, _)| *first);
        if first.is_some_and(|first| place.is_none_or(|place| first < place)) {
            return None;
        }
        let slot = pool.free.pop()?;
        pool.in_flight += 1;
        place.into_iter().for_each(|place| self.leave_line(place));
        self.last_id += 1;
        self.slots[slot as usize] = Slot { id: self.last_id, len, state: State::InFlight(None) };
        Some(Claim { id: self.last_id, slot })
    }

    /// Waits for a slot for `len` bytes, at the end of the line unless `place` is already set.
    pub fn join_line(&mut self, len: usize, place: &mut Option<u64>, waker: &Waker) {
        self.last_id += 1;
        self.pools[pool_for(len)].waiting.insert(*place.get_or_insert(self.last_id), waker.clone());
    }

    pub fn leave_line(&mut self, place: u64) {
        self.pools.iter_mut().for_each(|pool| drop(pool.waiting.remove(&place)));
    }

    /// Calls a waiter for each free slot. If there is none to come, results whose futures have not
    /// collected them make way: those futures may never be polled again.
    pub fn serve_line(&mut self, wakers: &mut Vec<Waker>) {
        for (index, slots) in [0..SMALL_SLOTS, SMALL_SLOTS..DEPTH].into_iter().enumerate() {
            let pool = &self.pools[index];
            if !pool.waiting.is_empty() && pool.free.is_empty() && pool.in_flight == 0 {
                slots.for_each(|slot| self.evict(slot));
            }
            let Pool { free, waiting, .. } = &mut self.pools[index];
            let called = std::iter::from_fn(|| waiting.pop_first()).take(free.len());
            wakers.extend(called.map(|(_, waker)| waker));
        }
    }

    fn evict(&mut self, index: usize) {
        if let Slot { id, len, state: State::Done(completion) } = self.slots[index] {
            let mut bytes = vec![0; len];
            self.buffer(index as u16).copy_to(&mut bytes);
            self.evicted.insert(id, (completion, bytes));
            self.free(index as u16);
        }
    }

    /// The part of a slot's buffer that was claimed.
    #[inline]
    pub fn buffer(&self, slot: u16) -> View<'_> {
        let index = usize::from(slot);
        let start = index * SMALL + index.saturating_sub(SMALL_SLOTS) * (LARGE - SMALL);
        let memory = self.memory.as_ref().expect("a slot is claimed only while there is memory");
        memory.view().slice(start, self.slots[index].len)
    }

    #[inline]
    pub fn complete(&mut self, completion: Completion, wakers: &mut Vec<Waker>) {
        let slot = &mut self.slots[usize::from(completion.cid)];
        self.pools[pool_for(slot.len)].in_flight -= 1;
        match std::mem::replace(&mut slot.state, State::Done(completion)) {
            State::InFlight(waker) => wakers.extend(waker),
            _ => self.free(completion.cid),
        }
    }

    /// If the operation is done, shows `take` its result and ends the claim.
    #[inline]
    pub fn collect<T>(
        &mut self,
        claim: Claim,
        take: impl FnOnce(&Completion, Output<'_>) -> T,
    ) -> Progress<T> {
        match &self.slots[usize::from(claim.slot)] {
            Slot { id, .. } if *id != claim.id => match self.evicted.remove(&claim.id) {
                Some((completion, bytes)) => {
                    Progress::Done(take(&completion, Output::Heap(&bytes)))
                }
                None => Progress::Lost,
            },
            Slot { state: State::Done(completion), .. } => {
                let value = take(completion, Output::Slot(self.buffer(claim.slot)));
                self.free(claim.slot);
                Progress::Done(value)
            }
            _ => Progress::InFlight,
        }
    }

    /// Has `waker` woken when an operation that is in flight completes.
    #[inline]
    pub fn watch(&mut self, claim: Claim, waker: &Waker) {
        match &mut self.slots[usize::from(claim.slot)].state {
            State::InFlight(Some(old)) => old.clone_from(waker),
            state => *state = State::InFlight(Some(waker.clone())),
        }
    }

    /// Ends a claim whose result is not wanted.
    pub fn abandon(&mut self, claim: Claim) {
        if let Progress::InFlight = self.collect(claim, |_, _| ()) {
            self.slots[usize::from(claim.slot)].state = State::Abandoned;
        }
    }

    #[inline]
    fn free(&mut self, slot: u16) {
        let Slot { len, .. } = std::mem::take(&mut self.slots[usize::from(slot)]);
        self.pools[pool_for(len)].free.push(slot);
    }
}

/// A completed operation's buffer.
#[derive(Clone, Copy)]
pub enum Output<'a> {
    Slot(View<'a>),
    Heap(&'a [u8]),
}

impl Output<'_> {
    /// Fills `out` from the start of the buffer.
    #[inline]
    pub fn copy_to(self, out: &mut [u8]) {
        match self {
            Self::Slot(view) => view.copy_to(out),
            Self::Heap(bytes) => out.copy_from_slice(&bytes[..out.len()]),
        }
    }
}
