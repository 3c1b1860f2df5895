//! Reads the fields that the plugin has written, in slurmd's log or in a job's output.

pub struct Field<'a> {
    pub key: &'a str,
    pub value: String,
    pub is_quoted: bool,
}

/// Reads `key=value key="quoted value"`, up to a value that is cut off.
pub fn read(text: &str) -> impl Iterator<Item = Field<'_>> {
    let mut rest = text.trim_end();
    std::iter::from_fn(move || {
        let (field, after) = first_field(rest)?;
        rest = after.trim_start();
        Some(field)
    })
}

fn first_field(text: &str) -> Option<(Field<'_>, &str)> {
    let (key, after_key) = text.split_once('=')?;
    let (value, rest) = match after_key.strip_prefix('"') {
        Some(quoted) => unquote(quoted)?,
        None => {
            let (value, rest) = after_key.split_once(' ').unwrap_or((after_key, ""));
            (value.into(), rest)
        }
    };
    let field = Field {
        key,
        value,
        is_quoted: after_key.starts_with('"'),
    };
    Some((field, rest))
}

/// Reads up to the closing quote, and returns the value and the rest.
fn unquote(text: &str) -> Option<(String, &str)> {
    let mut value = String::new();
    let mut chars = text.chars();
    loop {
        match chars.next()? {
            '"' => return Some((value, chars.as_str())),
            '\\' => value.push(chars.next()?),
            c => value.push(c),
        }
    }
}

/// The fields of one line, by their keys.
pub struct Fields<'a>(Vec<Field<'a>>);

impl<'a> Fields<'a> {
    pub fn of(text: &'a str) -> Self {
        Self(read(text).collect())
    }

    pub fn get(&self, key: &str) -> Option<&str> {
        let field = self.0.iter().find(|field| field.key == key)?;
        Some(&field.value)
    }

    pub fn number(&self, key: &str) -> Option<u64> {
        self.get(key)?.parse().ok()
    }
}
