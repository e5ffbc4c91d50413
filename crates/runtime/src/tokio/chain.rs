//! Running a chain as a future.

use std::io;

use byway_bpf_chains::Request;
use byway_bpf_chains::chain::MAX_RESULT_BYTES;
use byway_client::command::final_result;
use byway_client::{Urgency, functions};
use byway_nvme::chain::UNKNOWN_FUNCTION;
use byway_nvme::memory::View;
use byway_nvme::spec::{Command, Completion};
use byway_nvme::vendor::Handle;

use super::engine::{Engine, Exchange, Job};
use super::slots::Output;
use super::transfer::{Answer, Shared};
use crate::file::chain::{SHORT_CHAIN, USES_CACHE, handles, run_cached};

struct Chain<'a> {
    handle: Handle,
    others: Vec<Handle>,
    request: Request<'a>,
    output: &'a mut [u8],
    is_unknown: bool,
    answer: Answer,
}

impl Exchange for Chain<'_> {
    #[inline]
    fn buffer_len(&self) -> usize {
        let room = self.output.len().min(MAX_RESULT_BYTES);
        room.max(functions::request_bytes(self.request, self.others.len()))
    }

    #[inline]
    fn command(&mut self, buffer: View<'_>) -> Command {
        functions::command((self.handle, &self.others), self.request, buffer, self.output.len())
    }

    #[inline]
    fn finish(&mut self, completion: &Completion, buffer: Output<'_>) {
        self.is_unknown = completion.status() == UNKNOWN_FUNCTION;
        if !self.is_unknown {
            self.answer = final_result(functions::outcome(completion, self.request.function));
        }
        if let Some(Ok(len)) = self.answer {
            buffer.copy_to(&mut self.output[..len]);
        }
    }
}

impl Shared {
    #[inline]
    pub async fn run_chain(
        &self,
        others: &[&Self],
        request: Request<'_>,
        output: &mut [u8],
    ) -> io::Result<usize> {
        request.check().and(Request::check_files(1 + others.len()))?;
        if USES_CACHE && let Some(result) = self.run_cached_chain(others, request, output).await {
            return result;
        } else if request.function.image().is_some()
            && let Some(key) = self.blocking().binding().key()
            && let Some(others) = handles(key.serial(), others.iter().map(|it| it.blocking()))
            && let Some(engine) = Engine::get(self.blocking(), key.serial())
        {
            let chain = Chain {
                handle: key.handle(),
                others,
                request,
                output,
                is_unknown: false,
                answer: None,
            };
            let mut jobs = [Job::from(chain)];
            engine.run(&mut jobs).await;
            if jobs[0].exchange.is_unknown {
                Box::pin(self.load(request)).await?;
                engine.run(&mut jobs).await;
            }
            if let Some(result) = jobs[0].exchange.answer.take() {
                return result;
            }
        }
        Box::pin(self.run_blocking_chain(others, request, output)).await
    }

    #[inline]
    async fn run_cached_chain(
        &self,
        others: &[&Self],
        request: Request<'_>,
        output: &mut [u8],
    ) -> Option<io::Result<usize>> {
        let file = |index: usize| index.checked_sub(1).map_or(self, |other| others[other]);
        if self.blocking().binding().cache().is_mapped() {
            if !request.function.is_prepared() {
                let function = request.function.clone();
                Box::pin(self.unblock(move |_| function.prepare())).await.ok()?;
            }
            tokio::task::coop::consume_budget().await;
            let (count, file) = (1 + others.len(), |index| file(index).blocking());
            if let Some(result) = run_cached(count, file, request, output, SHORT_CHAIN) {
                return Some(result);
            }
        }
        for index in 0..=others.len() {
            file(index).note_miss().await;
        }
        None
    }

    /// If the function cannot be loaded, the blocking call that follows says why.
    async fn load(&self, request: Request<'_>) -> io::Result<()> {
        let function = request.function.clone();
        self.unblock(move |file| {
            if let Ok(Some(window)) = file.binding().window(Urgency::Optional) {
                let _ = window.session.load(&function);
            }
            Ok(())
        })
        .await
    }

    async fn run_blocking_chain(
        &self,
        others: &[&Self],
        request: Request<'_>,
        output: &mut [u8],
    ) -> io::Result<usize> {
        Engine::forget_closed();
        let others: Vec<Self> = others.iter().copied().cloned().collect();
        let (function, first) = (request.function.clone(), request.first);
        let (input, room) = (request.input.to_vec(), output.len().min(MAX_RESULT_BYTES));
        let run = move |file: &crate::File| {
            let mut result = vec![0; room];
            let others = Vec::from_iter(others.iter().map(Self::blocking));
            let request = Request { function: &function, first, input: &input };
            let len = file.run_chain_with(&others, request, &mut result)?;
            Ok((result, len))
        };
        let (result, len) = self.unblock(run).await?;
        output[..len].copy_from_slice(&result[..len]);
        Ok(len)
    }
}
