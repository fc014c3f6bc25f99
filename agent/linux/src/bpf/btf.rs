//! Reading BTF: the layout ([`Shape`]) of a map's key or value, and the offsets of the kernel's fields. aya keeps its
//! own reader private.

use std::ops::Range;

use crate::bpf::shape::{Field, Shape};

// The kinds of type, which are `BTF_KIND_*` in `linux/btf.h`.
const INT: u32 = 1;
const ARRAY: u32 = 3;
const STRUCT: u32 = 4;
const UNION: u32 = 5;
const ENUM: u32 = 6;
const TYPEDEF: u32 = 8;
const VOLATILE: u32 = 9;
const CONST: u32 = 10;
const FUNC: u32 = 12;
const FUNC_PROTO: u32 = 13;
const VAR: u32 = 14;
const DATASEC: u32 = 15;
const DECL_TAG: u32 = 17;
const ENUM64: u32 = 19;
const INT_SIGNED: u32 = 1 << 24;
/// How deeply the types of a [`Shape`] may be nested.
const MAX_DEPTH: u32 = 8;

/// BTF that the kernel has already validated.
pub struct Btf<'a> {
    /// The types in order of id. The first type has the id 1.
    types: Vec<Type<'a>>,
    names: &'a [u8],
}

struct Type<'a> {
    name: u32,
    kind: u32,
    size_or_target: u32,
    /// The bytes that follow the type's 12-byte `btf_type` header, such as a struct's members.
    details: &'a [u8],
}

impl<'a> Btf<'a> {
    pub fn parse(data: &'a [u8]) -> Option<Self> {
        let [_, header, types, types_length, names, names_length] =
            words(data).take(6).map(|word| word as usize).collect::<Vec<_>>().try_into().ok()?;
        let section = |start: usize, length: usize| data.get(header..)?.get(start..)?.get(..length);
        let mut rest = section(types, types_length)?;
        let mut types = Vec::new();
        while let Some((head, tail)) = rest.split_first_chunk::<12>() {
            let mut head = words(head);
            let name = head.next()?;
            let info = head.next()?;
            let size_or_target = head.next()?;
            let kind = info >> 24 & 0x7f;
            let members = info as usize & 0xff_ffff;
            // This is the length of the type's details, in 32-bit words.
            let length = match kind {
                INT | VAR | DECL_TAG => 1,
                ARRAY => 3,
                ENUM | FUNC_PROTO => 2 * members,
                STRUCT | UNION | DATASEC | ENUM64 => 3 * members,
                ..ENUM64 => 0,
                // The length of a newer kind is unknown, so the types after it cannot be found.
                _ => break,
            };
            let details;
            (details, rest) = tail.split_at_checked(4 * length)?;
            types.push(Type { name, kind, size_or_target, details });
        }
        Some(Self { types, names: section(names, names_length)? })
    }

    /// Returns `None` for a type that contains something that eniac's maps never have, such as a pointer, a union or a
    /// bit field.
    pub fn shape(&self, id: u32) -> Option<Shape> {
        self.shape_within(id, MAX_DEPTH)
    }

    fn shape_within(&self, id: u32, depth: u32) -> Option<Shape> {
        let Type { kind, size_or_target, details, .. } = self.get(id)?;
        let details: Vec<u32> = words(details).collect();
        let size = *size_or_target as usize;
        let inner = |id| self.shape_within(id, depth.checked_sub(1)?);
        match (*kind, &details[..]) {
            (INT, [encoding]) if size <= 8 => {
                Some(Shape::Number { size, is_signed: encoding & INT_SIGNED != 0 })
            }
            (ENUM, _) if size <= 4 => {
                let variant =
                    |[name, number]: &[u32; 2]| Some((self.name(*name)?.into(), i128::from(*number)));
                Some(Shape::Choice {
                    size,
                    variants: details.as_chunks().0.iter().map(variant).collect::<Option<_>>()?,
                })
            }
            (ARRAY, [element, _, count]) => {
                Some(Shape::List { element: Box::new(inner(*element)?), count: *count as usize })
            }
            (STRUCT, _) => {
                // The low 24 bits of `bits` are the offset in bits. The top byte is not zero for a bit field.
                let field = |[name, id, bits]: &[u32; 3]| {
                    let offset = (bits % 8 == 0 && bits >> 24 == 0).then_some(*bits as usize / 8)?;
                    Some(Field { name: self.name(*name)?.into(), offset, shape: inner(*id)? })
                };
                Some(Shape::Record {
                    size,
                    fields: details.as_chunks().0.iter().map(field).collect::<Option<_>>()?,
                })
            }
            (TYPEDEF | VOLATILE | CONST, _) => inner(*size_or_target),
            _ => None,
        }
    }

    pub fn function_id(&self, name: &str) -> Option<u32> {
        let is_wanted =
            |candidate: &Type<'_>| candidate.kind == FUNC && self.name(candidate.name) == Some(name);
        self.types.iter().position(is_wanted).map(|index| index as u32 + 1)
    }

    /// The byte offset of a field in a struct. `path` has a name for each level of nesting, as in `walk.dead`.
    pub fn offset(&self, name_of_struct: &str, path: &str) -> Option<u32> {
        let bits = self.bits(name_of_struct, path).filter(|bits| bits.is_empty() && bits.start % 8 == 0)?;
        Some(bits.start / 8)
    }

    /// Like [`Self::offset`], in bits. The range is empty unless the field is a bit field.
    pub fn bits(&self, name_of_struct: &str, path: &str) -> Option<Range<u32>> {
        let is_wanted = |candidate: &&Type<'_>| {
            candidate.kind == STRUCT && self.name(candidate.name) == Some(name_of_struct)
        };
        self.types.iter().filter(is_wanted).find_map(|outer| {
            let descend = |(outer, bits): (_, Range<u32>), name| self.member(outer, bits.start, name);
            path.split('.').try_fold((outer, 0..0), descend).map(|(_, bits)| bits)
        })
    }

    /// Returns a member's type and bits, given that `outer` begins at the bit `base`. The members of an anonymous struct
    /// or union count as members of `outer`.
    fn member(&self, outer: &Type<'a>, base: u32, desired: &str) -> Option<(&Type<'a>, Range<u32>)> {
        match outer.kind {
            TYPEDEF | VOLATILE | CONST => self.member(self.get(outer.size_or_target)?, base, desired),
            STRUCT | UNION => outer.details.chunks(12).find_map(|member| {
                let mut member = words(member);
                let name = self.name(member.next()?)?;
                let inner = self.get(member.next()?)?;
                let bits = member.next()?;
                let start = base + (bits & 0xff_ffff);
                match name {
                    "" => self.member(inner, start, desired),
                    name => (name == desired).then_some((inner, start..start + (bits >> 24))),
                }
            }),
            _ => None,
        }
    }

    fn get(&self, id: u32) -> Option<&Type<'a>> {
        self.types.get(id.checked_sub(1)? as usize)
    }

    fn name(&self, offset: u32) -> Option<&'a str> {
        std::ffi::CStr::from_bytes_until_nul(self.names.get(offset as usize..)?).ok()?.to_str().ok()
    }
}

fn words(bytes: &[u8]) -> impl Iterator<Item = u32> {
    bytes.as_chunks().0.iter().map(|word| u32::from_ne_bytes(*word))
}
