//! Why a team's pod gets no address, where the cause cannot affect the default pool.

use eniac_ipam::Pool;
use eniac_model::Problem;
use eniac_model::team::ENICONFIG_ANNOTATION;

use crate::cluster::EffectiveSettings;

pub fn missing_eniconfig(name: &str, settings: &EffectiveSettings, zone: &str) -> Problem {
    let namespace = settings.teams.iter().find(|(template, _)| template.name_in(zone) == name);
    let chooser = namespace.map_or("a Namespace".into(), |(_, namespace)| format!("Namespace {namespace:?}"));
    let chosen = format!("{chooser} chooses ENIConfig {name:?}");
    let names_it = |problem: &&Problem| problem.cause.contains(&format!("ENIConfig {name:?}"));
    match settings.problems.iter().find(names_it).or(settings.eniconfig_outage.as_ref()) {
        Some(problem) => Problem::new(format!("{chosen}, but {}", problem.cause), &problem.fix),
        None => Problem::new(
            format!("{chosen}, which does not exist"),
            format!(
                "Create it with a subnet in {zone}, or correct the Namespace's annotation {ENICONFIG_ANNOTATION}."
            ),
        ),
    }
}

pub fn irreversible(name: &str) -> Problem {
    Problem::new(
        format!("ENIAC_REVERSIBLE is set, and aws-node could not take over a pod of ENIConfig {name:?}"),
        format!("Unset ENIAC_REVERSIBLE, or remove the Namespace's annotation {ENICONFIG_ANNOTATION}."),
    )
}

pub fn branch_in_team(name: &str) -> Problem {
    Problem::new(
        format!("the pod asks for a branch ENI, but its Namespace confines it to ENIConfig {name:?}"),
        "Remove the SecurityGroupPolicy that selects the pod, and create the pod again.",
    )
}

/// `cards` says why each card takes no further ENI.
pub fn no_slot(pool: Pool<'_>, cards: &str) -> Problem {
    let others = pool.teams().filter(|other| other.id != pool.id && other.own_enis().next().is_some());
    let others: Vec<_> = others.filter_map(|other| other.id.team()).collect();
    let holders = match others.as_slice() {
        [] => "the default pool needs the other slots".into(),
        teams => format!("the other slots go to the default pool and to the ENIConfigs {}", teams.join(", ")),
    };
    let reasons: Vec<_> = [cards, &holders].into_iter().filter(|reason| !reason.is_empty()).collect();
    Problem::new(
        format!("no slot is left for an ENI of {}: {}", pool.id, reasons.join("; ")),
        "The pod starts once other pods have left this node and freed an ENI. `eniac plan` shows how many teams an \
         instance type holds.",
    )
}
