//! A file's operations: commands on this thread's engine, or else calls on the blocking pool.

use std::io;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use byway_nvme::memory::View;
use byway_nvme::spec::{Command, Completion};
use byway_nvme::vendor::{self, Handle};

use super::blocking::{DropElsewhere, unblock};
use super::engine::{Engine, Exchange, Job};
use super::slots::{LARGE, Output};
use crate::channel::{Failure, outcome};

/// A result, or `None` if the operation must go by another route.
pub type Answer = Option<io::Result<usize>>;

#[inline]
pub fn answer(outcome: Result<usize, Failure>) -> Answer {
    match outcome {
        Ok(len) => Some(Ok(len)),
        Err(Failure::Io(error)) => Some(Err(error)),
        Err(Failure::Gone) => None,
    }
}

#[inline]
fn on_buffer(handle: Handle, opcode: u8, offset: u64, buffer: View<'_>) -> Command {
    let (iova, len) = (buffer.as_ptr().addr() as u64, buffer.len());
    handle.command(opcode, offset, len as u64).with_buffer(iova, len as u32)
}

struct Read<'a> {
    handle: Handle,
    offset: u64,
    into: &'a mut [u8],
    answer: Answer,
}

impl Exchange for Read<'_> {
    #[inline]
    fn buffer_len(&self) -> usize {
        self.into.len()
    }

    #[inline]
    fn command(&mut self, buffer: View<'_>) -> Command {
        on_buffer(self.handle, vendor::READ_BYTES, self.offset, buffer)
    }

    #[inline]
    fn finish(&mut self, completion: &Completion, buffer: Output<'_>) {
        self.answer = answer(outcome(completion));
        if let Some(Ok(len)) = self.answer {
            buffer.copy_to(&mut self.into[..len]);
        }
    }
}

/// A command that brings no data back.
struct Order<'a> {
    handle: Handle,
    opcode: u8,
    offset: u64,
    mode: u32,
    data: &'a [u8],
    answer: Answer,
}

impl Exchange for Order<'_> {
    #[inline]
    fn buffer_len(&self) -> usize {
        self.data.len()
    }

    #[inline]
    fn command(&mut self, buffer: View<'_>) -> Command {
        buffer.copy_from(self.data);
        Command { cdw14: self.mode, ..on_buffer(self.handle, self.opcode, self.offset, buffer) }
    }

    #[inline]
    fn finish(&mut self, completion: &Completion, _: Output<'_>) {
        self.answer = answer(outcome(completion));
    }
}

/// An open file. Clones are for the tasks that work on it.
#[derive(Clone, Debug)]
pub struct Shared(Arc<DropElsewhere<crate::File>>);

impl Shared {
    pub fn new(file: crate::File) -> Self {
        Self(Arc::new(DropElsewhere::new(file)))
    }

    pub fn blocking(&self) -> &crate::File {
        &self.0
    }

    /// The file, which no longer closes on the blocking pool.
    pub fn into_blocking(self) -> crate::File {
        Arc::try_unwrap(self.0).map_or_else(|shared| shared.share(), DropElsewhere::into_inner)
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
        let (serial, handle) = self.0.peek().filter(|(serial, _)| *serial != 0)?;
        Some((Engine::get(&self.0, serial)?, handle))
    }

    #[inline]
    pub async fn read_at(&self, into: &mut [u8], offset: u64) -> io::Result<usize> {
        if into.len() <= LARGE
            && let Some((engine, handle)) = self.engine()
        {
            let mut jobs = [Job::from(Read { handle, offset, into, answer: None })];
            engine.run(&mut jobs).await;
            if let Some(result) = jobs[0].exchange.answer.take() {
                return result;
            }
        }
        Box::pin(self.read_batch(&mut [(offset, into)])).await.remove(0)
    }

    pub async fn read_batch(&self, reads: &mut [(u64, &mut [u8])]) -> Vec<io::Result<usize>> {
        let mut answers = self.read_on_engine(reads).await;
        let unanswered = reads.iter().zip(&answers).filter(|(_, answer)| answer.is_none());
        let rest: Vec<_> = unanswered.map(|((offset, into), _)| (*offset, into.len())).collect();
        if !rest.is_empty() {
            Engine::forget_closed();
            let read = |file: &crate::File, (offset, len)| {
                let mut bytes = vec![0; len];
                let len = file.read_at(&mut bytes, offset)?;
                bytes.truncate(len);
                io::Result::Ok(bytes)
            };
            let results = self
                .unblock(move |file| Ok(Vec::from_iter(rest.into_iter().map(|it| read(file, it)))))
                .await;
            let open = reads.iter_mut().zip(&mut answers).filter(|(_, answer)| answer.is_none());
            for (((_, into), answer), result) in open.zip(results.into_iter().flatten()) {
                *answer = Some(result.map(|bytes| {
                    into[..bytes.len()].copy_from_slice(&bytes);
                    bytes.len()
                }));
            }
        }
        let cancelled = || Err(io::Error::other("the tokio runtime is shutting down"));
        answers.into_iter().map(|answer| answer.unwrap_or_else(cancelled)).collect()
    }

    async fn read_on_engine(&self, reads: &mut [(u64, &mut [u8])]) -> Vec<Answer> {
        let Some((engine, handle)) = self.engine() else {
            return reads.iter().map(|_| None).collect();
        };
        let (mut jobs, mut counts) = (Vec::with_capacity(reads.len()), Vec::new());
        for (offset, into) in reads {
            let (before, mut offset, mut rest) = (jobs.len(), *offset, &mut **into);
            while !rest.is_empty() || jobs.len() == before {
                let into;
                (into, rest) = rest.split_at_mut(rest.len().min(LARGE));
                jobs.push(Job::from(Read { handle, offset, into, answer: None }));
                offset = offset.saturating_add(LARGE as u64);
            }
            counts.push(jobs.len() - before);
        }
        engine.run(&mut jobs).await;
        let mut rest = &mut jobs[..];
        let answers = counts.into_iter().map(|count| {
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
        answers.collect()
    }

    /// Each piece ends before the next starts, so a short write leaves nothing beyond its end.
    pub async fn write_at(&self, data: &[u8], offset: u64) -> io::Result<usize> {
        let mut total = 0;
        while self.0.writes_plainly() {
            let (piece, at) = (&data[total..data.len().min(total + LARGE)], offset + total as u64);
            let Some(result) = self.order(vendor::WRITE_BYTES, at, 0, piece).await else { break };
            match self.0.wrote(result) {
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
        let data = data.to_vec();
        self.unblock(move |file| file.write_at(&data, offset)).await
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
        match self.order(vendor::SYNC, 0, if all { vendor::SYNC_ALL } else { 0 }, &[]).await {
            Some(result) => self.0.synced(result.map(drop)),
            None if all => self.unblock(crate::File::sync_all).await,
            None => self.unblock(crate::File::sync_data).await,
        }
    }

    #[inline]
    async fn order(&self, opcode: u8, offset: u64, mode: u32, data: &[u8]) -> Answer {
        let (engine, handle) = self.engine()?;
        let mut jobs = [Job::from(Order { handle, opcode, offset, mode, data, answer: None })];
        engine.run(&mut jobs).await;
        jobs[0].exchange.answer.take()
    }
}
