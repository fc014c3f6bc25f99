//! Implements what all Describe actions share: selection by ID, filters and pagination.

use super::params::Params;
use super::xml::Xml;
use crate::cloud::{ApiError, ApiResult, Faults, Resource};
use crate::scenario::Pairs;

/// The marker in a NextToken that came with an empty page, under the `empty-pages` fault.
const AFTER_EMPTY: &str = "-empty";

/// A filter's name, and a function that returns an item's values for that filter.
pub type Field<'a, T> = (&'static str, &'a dyn Fn(&T) -> Vec<String>);

/// The definition of one Describe action.
pub struct Listing<'a, T> {
    pub resource: Resource,
    /// The request parameter that lists IDs.
    pub id_parameter: &'static str,
    /// The XML element that holds the results.
    pub set_name: &'static str,
    pub id: fn(&T) -> &str,
    pub tags: Option<fn(&T) -> &Pairs>,
    pub fields: &'a [Field<'a, T>],
    pub render: &'a dyn Fn(&T) -> Xml,
}

/// The position at which the next page of results starts, decoded from a NextToken.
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
    ) -> ApiResult<Xml>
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
            return Err(ApiError::not_found(self.resource, unknown));
        }
        if faults.empty_pages && paged && !follows_empty_page {
            let token = format!("{}{AFTER_EMPTY}:{after}", self.set_name);
            return Ok(Xml::new().list(self.set_name, []).text("nextToken", token));
        }
        items.retain(|item| {
            let id = (self.id)(item);
            (ids.is_empty() || ids.iter().any(|listed| listed == id))
                && id > after.as_str()
                && filters.iter().all(|filter| self.matches_filter(item, filter))
        });
        items.sort_by_key(|item| (self.id)(item));
        let has_more = items.len() > page_size;
        items.truncate(page_size);
        let last_before_next_page = if has_more { items.last() } else { None };
        let token = last_before_next_page.map(|last| format!("{}:{}", self.set_name, (self.id)(last)));
        Ok(Xml::new().list(self.set_name, items.into_iter().map(self.render)).text_if("nextToken", token))
    }

    /// Checks MaxResults against EC2's limits, and returns the page size. `ids` is the number of IDs in the
    /// request.
    fn page_size(&self, max_results: Option<u32>, ids: usize) -> ApiResult<usize> {
        let lists_instance_types = self.resource == Resource::InstanceType;
        if lists_instance_types && ids > 100 {
            return Err(ApiError::invalid_value("At most 100 instance types can be named"));
        }
        let max_size = if lists_instance_types || self.resource == Resource::PrefixList { 100 } else { 1000 };
        match max_results {
            None => Ok(if lists_instance_types { 100 } else { usize::MAX }),
            Some(_) if ids > 0 && !lists_instance_types => Err(ApiError::invalid_combination(format!(
                "The parameter {} cannot be used with the parameter MaxResults",
                self.id_parameter
            ))),
            Some(size) if (5..=max_size).contains(&size) => Ok(size as usize),
            Some(size) => {
                Err(ApiError::invalid_value(format!("MaxResults is {size}, but must be 5 to {max_size}")))
            }
        }
    }

    fn read_token(&self, token: &str) -> ApiResult<Position> {
        match token.strip_prefix(self.set_name).and_then(|rest| rest.split_once(':')) {
            Some((mark @ ("" | AFTER_EMPTY), last)) => {
                Ok(Position { after: last.into(), follows_empty_page: mark == AFTER_EMPTY })
            }
            _ => Err(ApiError::new("InvalidPaginationToken", format!("The token '{token}' is not valid"))),
        }
    }

    fn read_filter(&self, params: &mut Params, filter: &str) -> ApiResult<Filter> {
        let name: String = params.required(&format!("{filter}.Name"))?;
        let is_tag_filter = self.tags.is_some() && (name == "tag-key" || name.starts_with("tag:"));
        if !is_tag_filter && self.fields.iter().all(|(known, _)| *known != name) {
            return Err(ApiError::invalid_value(format!(
                "The filter '{name}' is invalid, or is not simulated"
            )));
        }
        let patterns = params.list(&format!("{filter}.Value"))?;
        if patterns.is_empty() {
            return Err(ApiError::invalid_value(format!("The filter '{name}' has no value")));
        }
        Ok(Filter { name, patterns })
    }

    fn matches_filter(&self, item: &T, filter: &Filter) -> bool {
        let values = match self.fields.iter().find(|(name, _)| *name == filter.name) {
            Some((_, values)) => values(item),
            None => {
                let tags = self.tags.into_iter().flat_map(|tags| tags(item));
                match filter.name.strip_prefix("tag:") {
                    Some(tag_key) => {
                        tags.filter(|(key, _)| *key == tag_key).map(|(_, value)| value.clone()).collect()
                    }
                    None => tags.map(|(key, _)| key.clone()).collect(),
                }
            }
        };
        values.iter().any(|value| filter.patterns.iter().any(|pattern| matches_wildcards(pattern, value)))
    }
}

/// Matches a filter value, which may contain the wildcards `*` and `?`.
fn matches_wildcards(pattern: &str, text: &str) -> bool {
    let text: Vec<char> = text.chars().collect();
    // `matched[n]` is true if the pattern so far matches exactly the first n characters.
    let mut matched = vec![false; text.len() + 1];
    matched[0] = true;
    for symbol in pattern.chars() {
        if symbol == '*' {
            for n in 1..matched.len() {
                matched[n] |= matched[n - 1];
            }
        } else {
            for n in (1..matched.len()).rev() {
                matched[n] = matched[n - 1] && (symbol == '?' || symbol == text[n - 1]);
            }
            matched[0] = false;
        }
    }
    matched[text.len()]
}
