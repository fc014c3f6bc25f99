//! How traffic divides over a p5's cards, and how closely a card keeps to its budget.

use std::path::Path;

use anyhow::Result;

use super::Limit::{AtLeast, Between};
use super::{Bar, Figures, Limit, figures_of};
use crate::{interrupt, root};

const NEAR_BUDGET: Limit = Between(0.85, 1.05);

pub const BARS: &[Bar] = &[
    Bar {
        key: "striped_vs_single",
        limit: AtLeast(7.0),
        what: "Downloads: one striped pod with 64 connections over one plain pod",
    },
    Bar {
        key: "spread_vs_single",
        limit: AtLeast(7.0),
        what: "Eight pods under `spread` over one plain pod",
    },
    Bar {
        key: "budget_cache_on",
        limit: NEAR_BUDGET,
        what: "An upload through a card, over the card's budget",
    },
    Bar { key: "budget_cache_off", limit: NEAR_BUDGET, what: "The same with the flow cache off" },
    Bar {
        key: "budget_ingress_cache_on",
        limit: NEAR_BUDGET,
        what: "A download through a card, over the card's budget",
    },
    Bar { key: "budget_ingress_cache_off", limit: NEAR_BUDGET, what: "The same with the flow cache off" },
];

pub fn measure(examples: &Path) -> Result<Figures> {
    // Ctrl-C reaches the example too; outlive it, so that the prompt returns after its clean-up.
    interrupt::defer()?;
    figures_of("Loading the cards of a simulated p5", &mut root::command(examples.join("cards")))
}
