//! What the Describe actions share: IDs, filters and paging.

use super::params::Params;
use super::xml::Xml;
use crate::cloud::{Faults, Outcome, Refusal, Resource};
use crate::scenario::Pairs;

/// Marks the token of an empty page.
const AFTER_EMPTY: &str = "-empty";

/// A filter's name, and the values that an item has for it.
pub type Field<'a, T> = (&'static str, &'a dyn Fn(&T) -> Vec<String>);

/// How one kind of resource is described.
pub struct Listing<'a, T> {
    pub resource: Resource,
    pub id_parameter: &'static str,
    pub set_name: &'static str,
    pub id: fn(&T) -> &str,
    pub tags: Option<fn(&T) -> &Pairs>,
    pub fields: &'a [Field<'a, T>],
    pub render: &'a dyn Fn(&T) -> Xml,
}

/// Where a listing goes on, as a NextToken tells it.
#[derive(Default)]
struct Position {
    /// The last ID that was listed.
    after: String,
    follows_empty_page: bool,
}

struct Filter {
    name: String,
    patterns: Vec<String>,
}

impl<T> Listing<'_, T> {
    pub fn answer<'i>(
        &self,
        mut params: Params,
        faults: &Faults,
        items: impl IntoIterator<Item = &'i T>,
    ) -> Outcome<Xml>
    where
        T: 'i,
    {
        let ids: Vec<String> = params.list(self.id_parameter)?;
        let filters = params.each("Filter", |params, filter| self.read_filter(params, filter))?;
        let paged = params.has("MaxResults") || params.has("NextToken");
        let page_size = self.page_size(params.number("MaxResults")?, ids.len())?;
        let token = params.optional::<String>("NextToken")?;
        let Position { after, follows_empty_page } =
            token.map(|token| self.read_token(&token)).transpose()?.unwrap_or_default();
        params.finish()?;

        let mut items: Vec<_> = items.into_iter().collect();
        if let Some(unknown) = ids.iter().find(|id| items.iter().all(|item| (self.id)(item) != *id)) {
            return Err(Refusal::not_found(self.resource, unknown));
        }
        if faults.empty_pages && paged && !follows_empty_page {
            let token = format!("{}{AFTER_EMPTY}:{after}", self.set_name);
            return Ok(Xml::new().list(self.set_name, []).text("nextToken", token));
        }
        items.retain(|item| {
            let id = (self.id)(item);
            (ids.is_empty() || ids.iter().any(|wanted| wanted == id))
                && id > after.as_str()
                && filters.iter().all(|filter| self.passes(item, filter))
        });
        items.sort_by_key(|item| (self.id)(item));
        let more = items.len() > page_size;
        items.truncate(page_size);
        let token =
            items.last().filter(|_| more).map(|last| format!("{}:{}", self.set_name, (self.id)(last)));
        Ok(Xml::new().list(self.set_name, items.into_iter().map(self.render)).text_if("nextToken", token))
    }

    fn page_size(&self, asked: Option<u32>, ids: usize) -> Outcome<usize> {
        let of_types = self.resource == Resource::InstanceType;
        if of_types && ids > 100 {
            return Err(Refusal::invalid_value("At most 100 instance types can be named"));
        }
        let largest = if of_types { 100 } else { 1000 };
        match asked {
            None => Ok(if of_types { 100 } else { usize::MAX }),
            Some(_) if ids > 0 && !of_types => Err(Refusal::invalid_combination(format!(
                "The parameter {} cannot be used with the parameter MaxResults",
                self.id_parameter
            ))),
            Some(size) if (5..=largest).contains(&size) => Ok(size as usize),
            Some(size) => {
                Err(Refusal::invalid_value(format!("MaxResults is {size}, but must be 5 to {largest}")))
            }
        }
    }

    fn read_token(&self, token: &str) -> Outcome<Position> {
        match token.strip_prefix(self.set_name).and_then(|rest| rest.split_once(':')) {
            Some((mark @ ("" | AFTER_EMPTY), last)) => {
                Ok(Position { after: last.into(), follows_empty_page: mark == AFTER_EMPTY })
            }
            _ => Err(Refusal::new("InvalidPaginationToken", format!("The token '{token}' is not valid"))),
        }
    }

    fn read_filter(&self, params: &mut Params, filter: &str) -> Outcome<Filter> {
        let name: String = params.required(&format!("{filter}.Name"))?;
        let on_tags = self.tags.is_some() && (name == "tag-key" || name.starts_with("tag:"));
        if !on_tags && self.fields.iter().all(|(known, _)| *known != name) {
            return Err(Refusal::invalid_value(format!(
                "The filter '{name}' is invalid, or is not simulated"
            )));
        }
        let patterns = params.list(&format!("{filter}.Value"))?;
        if patterns.is_empty() {
            return Err(Refusal::invalid_value(format!("The filter '{name}' has no value")));
        }
        Ok(Filter { name, patterns })
    }

    fn passes(&self, item: &T, filter: &Filter) -> bool {
        let values = match self.fields.iter().find(|(name, _)| *name == filter.name) {
            Some((_, values)) => values(item),
            None => {
                let tags = self.tags.into_iter().flat_map(|tags| tags(item));
                match filter.name.strip_prefix("tag:") {
                    Some(wanted) => tags.filter(|(key, _)| *key == wanted).map(|(_, v)| v.clone()).collect(),
                    None => tags.map(|(key, _)| key.clone()).collect(),
                }
            }
        };
        values.iter().any(|value| filter.patterns.iter().any(|pattern| matches(pattern, value)))
    }
}

/// Filter values may hold the wildcards `*` and `?`.
fn matches(pattern: &str, text: &str) -> bool {
    let text: Vec<char> = text.chars().collect();
    // reached[n]: the pattern so far can account for exactly the first n characters.
    let mut reached = vec![false; text.len() + 1];
    reached[0] = true;
    for symbol in pattern.chars() {
        if symbol == '*' {
            (1..reached.len()).for_each(|n| reached[n] |= reached[n - 1]);
        } else {
            for n in (1..reached.len()).rev() {
                reached[n] = reached[n - 1] && (symbol == '?' || symbol == text[n - 1]);
            }
            reached[0] = false;
        }
    }
    reached[text.len()]
}
