//! Which ENIConfig each Namespace chooses.

use std::collections::BTreeMap;

use eniac_model::Problem;
use eniac_model::cluster::{ClusterEvent, Kind, NamespaceChoices, Object};
use eniac_model::settings::ObjectSource;
use eniac_model::team::{ENICONFIG_ANNOTATION, EniConfigChoice, EniConfigTemplate};

/// The Namespaces of most static pods, which kubelet starts without the API server.
const STATIC_POD_NAMESPACES: [&str; 2] = ["default", "kube-system"];

#[derive(Debug, Default)]
pub struct NamespaceStore {
    choices: NamespaceChoices,
    /// What an earlier agent knew. It is emptied once the Namespaces have been listed.
    remembered: NamespaceChoices,
    outage: Option<Problem>,
}

impl NamespaceStore {
    /// Returns whether the event has changed anything.
    pub fn apply(&mut self, event: &ClusterEvent) -> bool {
        match event {
            ClusterEvent::Applied(Object::Namespace(namespace)) => {
                let earlier = self.choices.insert(namespace.name.clone(), namespace.eniconfig.clone());
                return earlier.as_ref() != Some(&namespace.eniconfig);
            }
            ClusterEvent::Deleted(Kind::Namespace, name) => {
                self.choices.remove(name);
                self.remembered.remove(name);
            }
            ClusterEvent::Outage(Kind::Namespace, problem) => {
                self.outage.clone_from(problem);
                if problem.is_none() {
                    self.remembered.clear();
                }
            }
            ClusterEvent::RememberedNamespaces(choices) => self.remembered.clone_from(choices),
            _ => return false,
        }
        true
    }

    pub fn outage(&self) -> Option<&Problem> {
        self.outage.as_ref()
    }

    fn get(&self, namespace: &str) -> Option<&EniConfigChoice> {
        self.choices.get(namespace).or_else(|| self.remembered.get(namespace))
    }

    /// Returns the ENIConfig of a Namespace's new pods, or `None` for the default pool. It fails if the pods must wait.
    pub fn eniconfig_of(
        &self,
        namespace: &str,
        source: &ObjectSource,
    ) -> Result<Option<&EniConfigTemplate>, Problem> {
        match self.get(namespace) {
            Some(EniConfigChoice::None) => Ok(None),
            Some(EniConfigChoice::Named(template)) => Ok(Some(template)),
            Some(EniConfigChoice::Mistake(problem)) => Err(problem.clone()),
            None => self.why_unknown(namespace, source).map_or(Ok(None), Err),
        }
    }

    /// A folder of manifests needs to list the Namespaces only once one of them chooses an ENIConfig.
    fn why_unknown(&self, namespace: &str, source: &ObjectSource) -> Option<Problem> {
        let unknown =
            format!("eniac does not know Namespace {namespace:?}, which may choose its pods' ENIConfig");
        if let Some(outage) = &self.outage {
            return Some(Problem::new(format!("{unknown}: {}", outage.cause), &outage.fix));
        }
        let has_teams = || self.choices.values().any(|choice| *choice != EniConfigChoice::None);
        match source {
            ObjectSource::Api(_) => Some(Problem::new(unknown, "Check that the Namespace exists.")),
            ObjectSource::Folder(folder) if !STATIC_POD_NAMESPACES.contains(&namespace) && has_teams() => {
                let folder = folder.display();
                let fix = format!(
                    "Add its manifest to {folder}, since another Namespace there has {ENICONFIG_ANNOTATION}."
                );
                Some(Problem::new(unknown, fix))
            }
            ObjectSource::Folder(_) | ObjectSource::Nowhere => None,
        }
    }

    /// Returns each ENIConfig that is chosen, with one of the Namespaces that choose it.
    pub fn teams(&self) -> BTreeMap<EniConfigTemplate, String> {
        let named = self.choices.iter().rev().filter_map(|(namespace, choice)| match choice {
            EniConfigChoice::Named(template) => Some((template.clone(), namespace.clone())),
            EniConfigChoice::None | EniConfigChoice::Mistake(_) => None,
        });
        named.collect()
    }

    pub fn mistake_of(&self, namespace: &str) -> Option<&Problem> {
        if let Some(EniConfigChoice::Mistake(problem)) = self.get(namespace) { Some(problem) } else { None }
    }

    pub fn mistakes(&self) -> impl Iterator<Item = &Problem> {
        self.choices.keys().filter_map(|namespace| self.mistake_of(namespace))
    }

    /// Returns what a later agent needs to start pods in the Namespaces `in_use`, or static pods.
    pub fn snapshot<'a>(&self, in_use: impl Iterator<Item = &'a str>) -> NamespaceChoices {
        let names = in_use.chain(STATIC_POD_NAMESPACES);
        names.filter_map(|name| Some((name.to_owned(), self.get(name)?.clone()))).collect()
    }
}
