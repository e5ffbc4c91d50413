//! Running a chain as a future.

use std::io;

use byway_bpf_chains::chain::SCRATCH_BYTES;
use byway_bpf_chains::{Request, RunChain};
use byway_client::command::final_result;
use byway_client::{Urgency, functions};
use byway_nvme::chain::UNKNOWN_FUNCTION;
use byway_nvme::memory::View;
use byway_nvme::spec::{Command, Completion};
use byway_nvme::vendor::Handle;

use super::engine::{Engine, Exchange, Job};
use super::slots::Output;
use super::transfer::{Answer, Shared};

struct Chain<'a> {
    handle: Handle,
    request: Request<'a>,
    output: &'a mut [u8],
    is_unknown: bool,
    answer: Answer,
}

impl Exchange for Chain<'_> {
    #[inline]
    fn buffer_len(&self) -> usize {
        SCRATCH_BYTES
    }

    #[inline]
    fn command(&mut self, buffer: View<'_>) -> Command {
        functions::command(self.handle, self.request, buffer, self.output.len())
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
    pub async fn run_chain(&self, request: Request<'_>, output: &mut [u8]) -> io::Result<usize> {
        request.check()?;
        if request.function.image().is_some()
            && let Some((engine, handle)) = self.engine()
        {
            let chain = Chain { handle, request, output, is_unknown: false, answer: None };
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
        Box::pin(self.run_blocking_chain(request, output)).await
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
        request: Request<'_>,
        output: &mut [u8],
    ) -> io::Result<usize> {
        Engine::forget_closed();
        let (function, first) = (request.function.clone(), request.first);
        let (input, room) = (request.input.to_vec(), output.len().min(SCRATCH_BYTES));
        let run = move |file: &crate::File| {
            let mut result = vec![0; room];
            let len =
                file.run_chain(Request { function: &function, first, input: &input }, &mut result)?;
            Ok((result, len))
        };
        let (result, len) = self.unblock(run).await?;
        output[..len].copy_from_slice(&result[..len]);
        Ok(len)
    }
}
