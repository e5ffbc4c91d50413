//! A file's operations: commands on this thread's engine, or else calls on the blocking pool.

use std::io::{self, IoSlice, IoSliceMut};
use std::sync::Arc;

use byway_client::command::{self, final_result, outcome};
use byway_client::sample::Timer;
use byway_client::{Control, Served};
use byway_nvme::memory::View;
use byway_nvme::spec::{Command, Completion};
use byway_nvme::vendor::Handle;
use byway_route::{Kind, Operation};

use super::blocking::{DropElsewhere, unblock};
use super::bounce::Bounce;
use super::engine::{Engine, Exchange, Job};
use super::slots::{LARGE, Output};

/// A result, or `None` if the operation must go by another route.
pub type Answer = Option<io::Result<usize>>;

struct Read<'a> {
    handle: Handle,
    offset: u64,
    into: &'a mut [u8],
    answer: Answer,
    was_relayed: bool,
}

impl<'a> Read<'a> {
    #[inline]
    fn new(handle: Handle, offset: u64, into: &'a mut [u8]) -> Self {
        Self { handle, offset, into, answer: None, was_relayed: false }
    }
}

impl Exchange for Read<'_> {
    #[inline]
    fn buffer_len(&self) -> usize {
        self.into.len()
    }

    #[inline]
    fn command(&mut self, buffer: View<'_>) -> Command {
        command::read(self.handle, self.offset, buffer)
    }

    #[inline]
    fn finish(&mut self, completion: &Completion, buffer: Output<'_>) {
        self.answer = final_result(outcome(completion));
        self.was_relayed = completion.was_relayed();
        if let Some(Ok(len)) = self.answer {
            buffer.copy_to(&mut self.into[..len]);
        }
    }
}

#[derive(Clone, Copy)]
enum Payload<'a> {
    Write(u64, &'a [u8]),
    Control(Control),
}

/// A command that brings no data back.
struct Change<'a> {
    handle: Handle,
    payload: Payload<'a>,
    answer: Answer,
    was_relayed: bool,
}

impl Exchange for Change<'_> {
    #[inline]
    fn buffer_len(&self) -> usize {
        if let Payload::Write(_, data) = self.payload { data.len() } else { 0 }
    }

    #[inline]
    fn command(&mut self, buffer: View<'_>) -> Command {
        match self.payload {
            Payload::Write(offset, data) => {
                buffer.copy_from(data);
                command::write(self.handle, offset, buffer)
            }
            Payload::Control(control) => control.encode(self.handle),
        }
    }

    #[inline]
    fn finish(&mut self, completion: &Completion, _: Output<'_>) {
        self.answer = final_result(outcome(completion));
        self.was_relayed = completion.was_relayed();
    }
}

/// Closing a file that the daemon has waits for the daemon, so that happens on the blocking pool.
#[derive(Debug)]
struct Closer(Option<crate::File>);

impl Drop for Closer {
    fn drop(&mut self) {
        let remote = self.0.take().filter(|file| file.binding().key().is_some());
        drop(remote.map(DropElsewhere::new));
    }
}

/// An open file. Clones are for the tasks that work on it.
#[derive(Clone, Debug)]
pub struct Shared(Arc<Closer>);

impl Shared {
    pub fn new(file: crate::File) -> Self {
        Self(Arc::new(Closer(Some(file))))
    }

    #[inline]
    pub fn blocking(&self) -> &crate::File {
        self.0.0.as_ref().expect("it is there until it is dropped")
    }

    /// The file, which no longer closes on the blocking pool.
    pub fn into_blocking(mut self) -> crate::File {
        let alone = Arc::get_mut(&mut self.0).and_then(|closer| closer.0.take());
        alone.unwrap_or_else(|| self.blocking().share())
    }

    pub async fn unblock<T: Send + 'static>(
        &self,
        action: impl FnOnce(&crate::File) -> io::Result<T> + Send + 'static,
    ) -> io::Result<T> {
        let file = self.clone();
        unblock(move || action(file.blocking())).await
    }

    /// This thread's engine and the file's handle there, unless the file is on the local route.
    #[inline]
    pub fn engine(&self) -> Option<(Arc<Engine>, Handle)> {
        let key = self.blocking().binding().key()?;
        Some((Engine::get(self.blocking(), key.serial())?, key.handle()))
    }

    #[inline]
    fn timer(&self, kind: Kind, offset: u64, len: usize, depth: usize) -> Option<Timer> {
        self.blocking().binding().timer(Operation { kind, offset, len, depth })
    }

    /// Tells the cost model of an operation: one on `engine`, or else a local one.
    async fn record(&self, timer: Timer, engine: Option<&Engine>, was_relayed: bool) {
        let sample = timer.stop(engine.map_or(1, Engine::depth), was_relayed);
        if self.blocking().binding().note_sample(sample, engine.is_some()) {
            let review = |file: &crate::File| {
                file.binding().review();
                Ok(())
            };
            let _ = Box::pin(self.unblock(review)).await;
        }
    }

    #[inline]
    pub async fn read_at(&self, into: &mut [u8], offset: u64) -> io::Result<usize> {
        if let Some(len) = self.read_cached(into, offset).await {
            return Ok(len);
        } else if into.len() <= LARGE
            && let Some((engine, handle)) = self.engine()
        {
            let timer = self.timer(Kind::Read, offset, into.len(), 1);
            let mut jobs = [Job::from(Read::new(handle, offset, into))];
            engine.run(&mut jobs).await;
            if let Some(result) = jobs[0].exchange.answer.take() {
                if let Some(timer) = timer {
                    self.record(timer, Some(&engine), jobs[0].exchange.was_relayed).await;
                }
                return result;
            }
        } else if let Some(len) = self.read_page_cache(into, offset, 1).await {
            return Ok(len);
        }
        Box::pin(self.read_batch(&mut [(offset, into)])).await.remove(0)
    }

    /// Reads from the read cache, unless the copy would keep other tasks waiting.
    #[inline]
    async fn read_cached(&self, into: &mut [u8], offset: u64) -> Option<usize> {
        let (binding, len) = (self.blocking().binding(), into.len());
        if binding.cache().is_mapped() && len <= LARGE {
            tokio::task::coop::consume_budget().await;
            return binding.read_cached(offset, &mut [IoSliceMut::new(into)], len);
        }
        self.note_miss().await;
        None
    }

    #[inline]
    pub async fn note_miss(&self) {
        if self.blocking().binding().wants_cache() {
            let map = |file: &crate::File| {
                file.binding().map_cache();
                Ok(())
            };
            let _ = Box::pin(self.unblock(map)).await;
        }
    }

    /// Reads a local file in this task. The blocking pool takes twenty times as long.
    async fn read_page_cache(&self, into: &mut [u8], offset: u64, depth: usize) -> Option<usize> {
        tokio::task::coop::consume_budget().await;
        let timer = self.timer(Kind::Read, offset, into.len(), depth);
        let len =
            (into.len() <= LARGE).then(|| self.blocking().read_without_waiting(into, offset))??;
        if let Some(timer) = timer {
            self.record(timer, None, false).await;
        }
        Some(len)
    }

    pub async fn read_batch(&self, reads: &mut [(u64, &mut [u8])]) -> Vec<io::Result<usize>> {
        let (mut answers, depth) = (Vec::with_capacity(reads.len()), reads.len());
        let cache = self.blocking().binding().cache();
        reads.iter().for_each(|(offset, into)| cache.prefetch(*offset, into.len().min(512)));
        for (offset, into) in reads.iter_mut() {
            answers.push(self.read_cached(into, *offset).await.map(Ok));
        }
        self.read_on_engine(reads, &mut answers).await;
        for ((offset, into), answer) in reads.iter_mut().zip(&mut answers) {
            if answer.is_none() {
                *answer = self.read_page_cache(into, *offset, depth).await.map(Ok);
            }
        }
        let unanswered = reads.iter().zip(&answers).filter(|(_, answer)| answer.is_none());
        let rest: Vec<_> = unanswered.map(|((offset, into), _)| (*offset, into.len())).collect();
        if !rest.is_empty() {
            Engine::forget_closed();
            let read = move |file: &crate::File, (offset, len)| {
                let mut bytes = Bounce::zeroed(file, len);
                let len =
                    file.read_at_depth(&mut [IoSliceMut::new(&mut bytes)], offset, Some(depth))?;
                io::Result::Ok((bytes, len))
            };
            let results = self
                .unblock(move |file| Ok(Vec::from_iter(rest.into_iter().map(|it| read(file, it)))))
                .await;
            let open = reads.iter_mut().zip(&mut answers).filter(|(_, answer)| answer.is_none());
            for (((_, into), answer), result) in open.zip(results.into_iter().flatten()) {
                *answer = Some(result.map(|(bytes, len)| {
                    into[..len].copy_from_slice(&bytes[..len]);
                    len
                }));
            }
        }
        let cancelled = || Err(io::Error::other("the tokio runtime is shutting down"));
        answers.into_iter().map(|answer| answer.unwrap_or_else(cancelled)).collect()
    }

    /// Runs the reads that have no answer yet.
    async fn read_on_engine(&self, reads: &mut [(u64, &mut [u8])], answers: &mut [Answer]) {
        let is_needed = answers.iter().any(Option::is_none);
        let Some((engine, handle)) = is_needed.then(|| self.engine()).flatten() else { return };
        let (mut jobs, mut counts) = (Vec::with_capacity(reads.len()), Vec::new());
        for ((offset, into), _) in reads.iter_mut().zip(&*answers).filter(|(_, it)| it.is_none()) {
            let (before, mut offset, mut rest) = (jobs.len(), *offset, &mut **into);
            while !rest.is_empty() || jobs.len() == before {
                let into;
                (into, rest) = rest.split_at_mut(rest.len().min(LARGE));
                jobs.push(Job::from(Read::new(handle, offset, into)));
                offset = offset.saturating_add(LARGE as u64);
            }
            counts.push(jobs.len() - before);
        }
        engine.run(&mut jobs).await;
        let mut rest = &mut jobs[..];
        let results = counts.into_iter().map(|count| {
            let mut total = 0;
            for piece in rest.split_off_mut(..count)? {
                match piece.exchange.answer.take()? {
                    Ok(LARGE) => total += LARGE,
                    Ok(short) => return Some(Ok(total + short)),
                    Err(_) if total > 0 => break,
                    Err(error) => return Some(Err(error)),
                }
            }
            Some(Ok(total))
        });
        let open = answers.iter_mut().filter(|answer| answer.is_none());
        open.zip(results).for_each(|(answer, result)| *answer = result);
    }

    /// Each piece ends before the next starts, so a short write leaves nothing beyond its end.
    pub async fn write_at(&self, data: &[u8], offset: u64) -> io::Result<usize> {
        let mut total = 0;
        while self.blocking().writes_plainly() {
            let (piece, at) = (&data[total..data.len().min(total + LARGE)], offset + total as u64);
            let Some(result) = self.change(Payload::Write(at, piece)).await else { break };
            match self.blocking().after_write(Served { result, was_remote: true }) {
                Ok(LARGE) if total + LARGE < data.len() => total += LARGE,
                Ok(last) => return Ok(total + last),
                Err(_) if total > 0 => break,
                Err(error) => return Err(error),
            }
        }
        if total > 0 {
            return Ok(total);
        }
        Engine::forget_closed();
        // The trip to the blocking pool is part of what the local route costs.
        let timer = self.timer(Kind::Write, offset, data.len(), 1);
        let data = Bounce::copy(self.blocking(), data);
        let written = self
            .unblock(move |file| file.write_at_depth(&[IoSlice::new(&data)], offset, None))
            .await?;
        if let Some(timer) = timer {
            self.record(timer, None, false).await;
        }
        Ok(written)
    }

    pub async fn write_all_at(&self, mut data: &[u8], mut offset: u64) -> io::Result<()> {
        while !data.is_empty() {
            match self.write_at(data, offset).await? {
                0 => return Err(io::ErrorKind::WriteZero.into()),
                len => (data, offset) = (&data[len..], offset + len as u64),
            }
        }
        Ok(())
    }

    pub async fn sync(&self, all: bool) -> io::Result<()> {
        let control = if all { Control::SyncAll } else { Control::SyncData };
        match self.change(Payload::Control(control)).await {
            Some(result) => self.blocking().binding().after_sync(result.map(drop)),
            None if all => self.unblock(crate::File::sync_all).await,
            None => self.unblock(crate::File::sync_data).await,
        }
    }

    #[inline]
    async fn change(&self, payload: Payload<'_>) -> Answer {
        let (engine, handle) = self.engine()?;
        let timer = match payload {
            Payload::Write(offset, data) => self.timer(Kind::Write, offset, data.len(), 1),
            Payload::Control(_) => self.timer(Kind::Sync, 0, 0, 1),
        };
        let mut jobs = [Job::from(Change { handle, payload, answer: None, was_relayed: false })];
        engine.run(&mut jobs).await;
        let result = jobs[0].exchange.answer.take()?;
        if let Some(timer) = timer {
            self.record(timer, Some(&engine), jobs[0].exchange.was_relayed).await;
        }
        Some(result)
    }
}
