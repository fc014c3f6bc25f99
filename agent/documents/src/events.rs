//! YAML as a stream of events, from the parser that `serde_yaml_ng` uses.
//!
//! That crate keeps all of a document's events before it shows the first, which is too late to refuse them.
#![expect(unsafe_code, reason = "the parser has only libyaml's interface")]

use std::ffi::CStr;
use std::marker::PhantomData;
use std::mem::MaybeUninit;

pub enum Event {
    /// The start or the end of one.
    Document,
    Scalar(Node),
    /// Of a list or a mapping.
    Start(Node),
    End,
    Alias(String),
}

pub struct Node {
    pub anchor: Option<String>,
    pub tag_bytes: usize,
    pub text_bytes: usize,
}

/// Ends at the first fault.
pub struct Events<'a> {
    /// It points to itself, so it must not move.
    parser: *mut unsafe_libyaml::yaml_parser_t,
    text: PhantomData<&'a str>,
}

impl<'a> Events<'a> {
    pub fn of(text: &'a str) -> Self {
        let parser = Box::into_raw(Box::<unsafe_libyaml::yaml_parser_t>::new_uninit()).cast();
        // SAFETY: the first call fills the parser, and aborts for want of memory. The text outlives it.
        unsafe {
            let _ = unsafe_libyaml::yaml_parser_initialize(parser);
            unsafe_libyaml::yaml_parser_set_encoding(parser, unsafe_libyaml::YAML_UTF8_ENCODING);
            unsafe_libyaml::yaml_parser_set_input_string(parser, text.as_ptr(), text.len() as u64);
        }
        Self { parser, text: PhantomData }
    }
}

impl Iterator for Events<'_> {
    type Item = Event;

    fn next(&mut self) -> Option<Event> {
        let mut raw = MaybeUninit::uninit();
        // SAFETY: a parse that succeeds fills the event, which is freed once it has been copied.
        unsafe {
            if unsafe_libyaml::yaml_parser_parse(self.parser, raw.as_mut_ptr()).fail {
                return None;
            }
            let event = copy(raw.assume_init_ref());
            unsafe_libyaml::yaml_event_delete(raw.as_mut_ptr());
            event
        }
    }
}

impl Drop for Events<'_> {
    fn drop(&mut self) {
        // SAFETY: `of` made it in a box, and nothing else has the pointer.
        unsafe {
            unsafe_libyaml::yaml_parser_delete(self.parser);
            drop(Box::from_raw(self.parser));
        }
    }
}

/// # Safety
/// The event must be as the parser gave it.
unsafe fn copy(raw: &unsafe_libyaml::yaml_event_t) -> Option<Event> {
    // SAFETY: an anchor or a tag is null, or ends in a NUL.
    let word = |start: *mut u8| (!start.is_null()).then(|| unsafe { CStr::from_ptr(start.cast()) });
    let name = |start| word(start).map(|name| name.to_string_lossy().into_owned());
    let node = |anchor, tag, text_bytes| Node {
        anchor: name(anchor),
        tag_bytes: word(tag).map_or(0, CStr::count_bytes),
        text_bytes,
    };
    let data = &raw.data;
    // SAFETY: the type says which part of the union is filled.
    Some(unsafe {
        match raw.type_ {
            unsafe_libyaml::YAML_STREAM_START_EVENT
            | unsafe_libyaml::YAML_DOCUMENT_START_EVENT
            | unsafe_libyaml::YAML_DOCUMENT_END_EVENT => Event::Document,
            unsafe_libyaml::YAML_SCALAR_EVENT => {
                Event::Scalar(node(data.scalar.anchor, data.scalar.tag, data.scalar.length as usize))
            }
            unsafe_libyaml::YAML_SEQUENCE_START_EVENT => {
                Event::Start(node(data.sequence_start.anchor, data.sequence_start.tag, 0))
            }
            unsafe_libyaml::YAML_MAPPING_START_EVENT => {
                Event::Start(node(data.mapping_start.anchor, data.mapping_start.tag, 0))
            }
            unsafe_libyaml::YAML_SEQUENCE_END_EVENT | unsafe_libyaml::YAML_MAPPING_END_EVENT => Event::End,
            unsafe_libyaml::YAML_ALIAS_EVENT => Event::Alias(name(data.alias.anchor)?),
            _ => return None,
        }
    })
}
