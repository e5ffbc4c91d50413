//! Loads the functions of chains. Compiling takes milliseconds, on the thread of the client that asks.

use std::sync::Arc;

use byway_bpf_chains::chain::INTERFACE;
use byway_bpf_chains::{Compiled, Image, Program};
use byway_nvme::chain::{FUNCTION_LIMIT, MAX_IMAGE_BYTES};
use byway_nvme::spec::{Command, Status};

use super::Controller;
use crate::client::{ChainFunction, Namespaces};

/// What a function is charged beside its instructions: its data, and a mapping of its own.
const FUNCTION_BYTES: u64 = 64 << 10;
/// An instruction's decoded form and its machine code.
const INSTRUCTION_BYTES: u64 = 96;

impl Controller<'_> {
    pub(super) fn load_function(&self, command: &Command) -> Result<(), Status> {
        if !matches!(self.client.namespaces, Namespaces::Files) {
            return Err(Status::INVALID_OPCODE);
        }
        let program = Image::decode(&self.receive_image(command)?)
            .and_then(|image| Program::validate(&image, INTERFACE))
            .map_err(|_| Status::INVALID_FIELD)?;
        let bytes = FUNCTION_BYTES + program.instructions() as u64 * INSTRUCTION_BYTES;
        let claim = self.client.budgets.function_bytes.claim(bytes).ok_or(FUNCTION_LIMIT)?;
        let _one_at_a_time = self.client.budgets.compiler.lock();
        let engine = Compiled::new(program).map_err(|_| Status::INTERNAL_ERROR)?;
        let function = Arc::new(ChainFunction { number: command.cdw11, engine, _claim: claim });
        let _replaced = self.client.functions.write().insert(function.number, function);
        Ok(())
    }

    pub(super) fn unload_function(&self, command: &Command) -> Result<(), Status> {
        let function = self.client.functions.write().remove(&command.cdw11);
        function.map(drop).ok_or(Status::INVALID_FIELD)
    }

    fn receive_image(&self, command: &Command) -> Result<Vec<u8>, Status> {
        let len = command.cdw10 as usize;
        if len > MAX_IMAGE_BYTES {
            return Err(Status::INVALID_FIELD);
        }
        let mut image = vec![0; len];
        self.receive(command, &mut image).map(|()| image)
    }
}
