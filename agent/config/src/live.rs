//! The settings that the Node's annotations override while the agent runs.

use eniac_model::annotations::yes_or_no;
use eniac_model::cluster::{CAPACITY_ANNOTATION, Values};
use eniac_model::settings::{CardRules, LiveSettings};
use eniac_model::text::did_you_mean;
use eniac_model::{PoolConfig, Problem, Trunking, UsableSlots};

use crate::pool;
use crate::settings::Settings;
use crate::source::{self, Source};

impl Settings {
    /// Applies the Node's `annotations`. A setting in [`CardRules`] whose annotation cannot be read keeps its
    /// `previous` value, so that a typing mistake does not lift a limit that protects a running job.
    pub fn live(&self, annotations: &Values, previous: Option<&CardRules>) -> LiveSettings {
        let mut source = Source::new(&self.environment, annotations);
        let from_annotations = pool::read(&mut source);
        let provisioning = from_annotations.provisioning && !self.imds_only;
        let flow_cache = source.annotation("ENIAC_FLOW_CACHE", yes_or_no).unwrap_or(self.flags.flow_cache);
        let cards = self.flags.cards.rules.with_annotations(&mut source, previous);
        // An unknown annotation is reported if it has eniac's prefix, or is within two edits of a known annotation.
        let known: Vec<_> = source.looked_up.iter().map(|name| source::annotation_for(name)).collect();
        let is_setting = |key: &&String| {
            (key.starts_with("eniac.io/") || did_you_mean(key, &known, 2).is_some())
                && *key != CAPACITY_ANNOTATION
        };
        for key in annotations.keys().filter(is_setting).filter(|key| !known.contains(key)) {
            let fix = match did_you_mean(key, &known, 3) {
                Some(meant) => format!("Did you mean {meant}?"),
                None => format!("Remove it, or use one of {}.", known.join(", ")),
            };
            source
                .problems
                .push(Problem::new(format!("the Node annotation {key:?} is not one of eniac's"), fix));
        }
        let usable_slots = match (self.flags.reversible, self.node.multi_nic) {
            (false, _) => UsableSlots::Anywhere,
            (true, true) => UsableSlots::NoTrunk,
            (true, false) => UsableSlots::FirstCardNoTrunk,
        };
        let has_controller = self.node.has_api_server();
        let trunking = match (has_controller, self.flags.create_trunk) {
            _ if !self.node.pod_eni => Trunking::Off,
            (true, true) => Trunking::ByControllerOrOwn,
            (true, false) => Trunking::ByController,
            (false, true) => Trunking::Own,
            (false, false) => Trunking::AdoptOnly,
        };
        let pool = PoolConfig {
            trunking,
            trunk_grant: self.flags.trunk_grant_account.clone(),
            families: self.node.stack.families,
            egress: self.node.stack.egress,
            provisioning,
            usable_slots,
            cluster: self.cluster.clone(),
            reserved: cards.reserved_cards.clone(),
            placement: cards.placement,
            idle_timeouts: self.flags.cards.idle_timeouts(),
            ..from_annotations
        };
        LiveSettings { pool, flow_cache, cards, problems: source.problems }
    }
}
