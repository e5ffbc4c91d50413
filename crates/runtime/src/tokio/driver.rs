//! The task that takes an engine's completions and wakes their futures.
//!
//! While commands are in flight it looks at the ring between the runtime's other tasks, for as long
//! as a blocking call would spin. Then it waits for the queue's eventfd in tokio's reactor.

use std::future::poll_fn;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::Instant;

use byway_client::{Channel, Session, Urgency, Window};
use byway_wait::{Action, Wait};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use super::blocking::{DropElsewhere, unblock};
use super::engine::{Engine, Link, State};
use super::slots::{BYTES, DEPTH};

/// Starts the driver of a new engine, for the session `serial` that `file` is on.
pub fn spawn(engine: &Arc<Engine>, file: crate::File, serial: u32) {
    let mut driver = Driver { engine: Arc::clone(engine), wakers: Vec::new(), wait: None };
    let file = DropElsewhere::new(file);
    // Whatever ends the task, dropping the driver sends the engine's futures by another route.
    tokio::spawn(async move { driver.run(file, serial).await });
}

/// What the driver does after a pass.
enum Next {
    /// Runs again after the tasks that are ready.
    Again,
    /// The same, but the runtime looks at its timers and sockets first.
    Yield,
    Sleep,
    End,
}

struct Driver {
    engine: Arc<Engine>,
    wakers: Vec<Waker>,
    /// The wait for the next completion.
    wait: Option<Wait>,
}

impl Driver {
    async fn run(&mut self, file: DropElsewhere<crate::File>, serial: u32) -> io::Result<()> {
        let (channel, memory) =
            unblock(move || match file.into_inner().binding().window(Urgency::Optional)? {
                Some(Window { session, .. }) if session.serial == serial => {
                    let (channel, memory) = Channel::new(&session, DEPTH, BYTES)?;
                    Ok((DropElsewhere::new(channel), memory))
                }
                _ => Err(io::ErrorKind::NotConnected.into()),
            })
            .await?;
        let session = Arc::clone(&channel.session);
        #[allow(deprecated, reason = "it is unsound only for a descriptor that is not owned")]
        let watch = |fd: OwnedFd| AsyncFd::with_interest(fd, Interest::READABLE);
        let interrupt = watch(channel.interrupt.try_clone()?)?;
        let socket = watch(session.as_fd().try_clone_to_owned()?)?;
        {
            let mut state = self.engine.0.lock();
            state.slots.open(memory);
            state.link = Link::Open(channel.into_inner());
        }
        while poll_fn(|cx| self.poll(cx, &session, &interrupt, &socket)).await? {
            tokio::task::yield_now().await;
        }
        Ok(())
    }

    /// Ready with whether to go on.
    fn poll(
        &mut self,
        cx: &mut Context<'_>,
        session: &Session,
        interrupt: &AsyncFd<OwnedFd>,
        socket: &AsyncFd<OwnedFd>,
    ) -> Poll<io::Result<bool>> {
        loop {
            let next = pass(&mut self.engine.0.lock(), cx, &mut self.wait, &mut self.wakers);
            self.wakers.drain(..).for_each(Waker::wake);
            match next {
                Next::Again => {
                    cx.waker().wake_by_ref();
                    return Poll::Pending;
                }
                Next::Yield => return Poll::Ready(Ok(true)),
                Next::End => return Poll::Ready(Ok(false)),
                Next::Sleep => {}
            }
            // The reactor reports each signal of an eventfd, so its count need not be read.
            if let Poll::Ready(mut signalled) = interrupt.poll_read_ready(cx)? {
                signalled.clear_ready();
            } else {
                // Replies to other threads' requests come this way too.
                std::task::ready!(socket.poll_read_ready(cx))?.clear_ready();
                if session.has_closed() {
                    return Poll::Ready(Ok(false));
                }
            }
        }
    }
}

fn pass(
    state: &mut State,
    cx: &Context<'_>,
    wait: &mut Option<Wait>,
    wakers: &mut Vec<Waker>,
) -> Next {
    let was_asleep = wait.as_ref().is_none_or(Wait::has_slept);
    state.driver = None;
    state.submit();
    state.slots.serve_line(wakers);
    let in_flight = state.slots.in_flight();
    let Link::Open(channel) = &mut state.link else { return Next::End };
    if in_flight > 0 && (channel.is_ready() || (!was_asleep && channel.spin_briefly())) {
        if let Some(wait) = wait.take() {
            channel.end_wait(wait);
        }
        state.reap(wakers);
        state.notice_solo();
        return Next::Again;
    } else if !wakers.is_empty() {
        return Next::Again;
    } else if in_flight == 0 && state.is_orphaned {
        return Next::End;
    } else if in_flight == 0 {
        // A future has collected for itself whatever was being waited for.
        *wait = None;
    } else {
        let wait = wait.get_or_insert_with(|| Wait::new(Instant::now()));
        if channel.next_action(wait) != Action::Sleep {
            return Next::Yield;
        } else if !channel.may_sleep() {
            return Next::Again;
        }
    }
    state.driver = Some(cx.waker().clone());
    Next::Sleep
}

impl Drop for Driver {
    fn drop(&mut self) {
        let mut state = self.engine.0.lock();
        state.submit();
        state.reap(&mut self.wakers);
        state.slots.close(&mut self.wakers);
        let link = std::mem::replace(&mut state.link, Link::Closed(Instant::now()));
        drop(state);
        if let Link::Open(channel) = link {
            drop(DropElsewhere::new(channel));
        }
        self.wakers.drain(..).for_each(Waker::wake);
    }
}
