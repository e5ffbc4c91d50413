//! Completions that the timing model holds back.

use std::collections::VecDeque;
use std::time::Instant;

use super::Ticket;
use super::engine::{Admitted, Step};
use crate::failure::Outcome;
use crate::request::Op;
use crate::timing::Model;

/// Commands that have been served, in the order in which they are due.
#[derive(Default)]
pub struct Delayed(VecDeque<(Instant, Ticket, Outcome)>);

impl Delayed {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Finishes a transfer on the memory medium now, and keeps its completion until it is due.
    #[cold]
    pub fn hold<'g>(&mut self, model: &Model, admitted: &Admitted<'g>, step: Step<'g>) -> Step<'g> {
        let request = &admitted.request;
        let due = model.book(Instant::now(), request.op != Op::Read, request.len);
        let outcome = match step {
            Step::Copy(copy) => copy.run(),
            Step::Done(outcome) => outcome,
            other => return other,
        };
        let at = self.0.partition_point(|held| held.0 <= due);
        self.0.insert(at, (due, admitted.ticket, outcome));
        Step::Started
    }

    pub fn pop_due(&mut self) -> Option<(Ticket, Outcome)> {
        let due = self.0.pop_front_if(|held| held.0 <= Instant::now());
        due.map(|(_, ticket, outcome)| (ticket, outcome))
    }
}
