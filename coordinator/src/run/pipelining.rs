//! Pipelined loads. A load on `local` may start while its input is still being written. It gets no permission to commit
//! before that input is *sealed*, which means complete, and if anything goes wrong until then, it is as if it had never
//! started.

use super::board::Board;
use super::duty::Duty;
use super::event::World;
use super::phase::{Phase, Pipelining};
use super::task::{Task, TaskInput};

/// Starts a copy of one of the board's tasks as a pipelined load if it can be one, or keeps such a load in step with
/// its input.
pub(super) fn update(load: &mut Task, board: &Board, world: &World<'_>) {
    let [TaskInput::Stage(writer)] = load.inputs[..] else { return };
    if board.counts(writer).size != 1 {
        return;
    }
    let can_start = can_start(load, board, writer, world);
    let Task { phase: input_phase, attempt: input_attempt, deadline: input_deadline, .. } =
        *board.task(writer);
    if can_start {
        load.phase = Phase::Running;
        load.attempt = 1;
        load.pipelining = Pipelining::Following(input_attempt);
        load.started = Some(world.now);
        // The load's own time starts only when its input is ready.
        load.deadline = input_deadline.map(|end| end + load.policy.timeout);
    } else if load.is_following_input() {
        let is_same_attempt = load.pipelining == Pipelining::Following(input_attempt);
        match input_phase {
            Phase::Running if is_same_attempt => {}
            Phase::Succeeded if is_same_attempt => {
                load.pipelining = Pipelining::CaughtUp;
                load.deadline = Some(world.now + load.policy.timeout);
            }
            _ => load.withdraw(),
        }
    }
}

/// Whether the load waits for nothing but `writer`, whose running attempt has announced that its rows can be read as
/// they are written.
fn can_start(load: &Task, board: &Board, writer: usize, world: &World<'_>) -> bool {
    let input = board.task(writer);
    load.pipelining == Pipelining::Possible
        && load.phase == Phase::Pending
        && load.attempt == 0
        && load.duty == Duty::Step
        && input.phase == Phase::Running
        && input.announced == input.attempt
        && load.needs.iter().all(|need| *need == writer || board.have_succeeded(&[*need]))
        && load.follows.iter().all(|followed| board.task(*followed).phase == Phase::Succeeded)
        && world.roster.takes_steps(&load.agent)
}
