//! What `eniac top` shows: a [`Sample`] of the traffic of pods, cards and flows.

mod render;
mod sample;
mod screen;
mod view;

pub use render::{Length, render};
pub use sample::{CardUse, EfaUse, FlowUse, GroupUse, PodUse, Rates, Sample, Usage};
pub use screen::watch;
pub use view::View;
