//! Cuts a script into simple commands, and their words into pieces.

use super::cursor::Cursor;

/// A part of a word.
#[derive(Clone, Debug, PartialEq)]
pub enum Piece {
    Text(String),
    /// `$NAME`, `$1` or `${NAME:-default}`.
    Variable {
        name: String,
        default: Option<String>,
        is_quoted: bool,
    },
    /// `"$@"`.
    Arguments,
    /// A command's output, a pattern, or anything else that only the running shell will know.
    Unknown,
}

/// The result of these commands is a question, where another command's failure is an accident.
const TESTS: [&str; 9] = [
    "[", "[[", "test", "grep", "command", "which", "type", "hash", "false",
];

/// The descriptors up to this one are standard input, output and error.
const LAST_STANDARD_DESCRIPTOR: u32 = 2;

pub type Word = Vec<Piece>;

/// A simple command, with what its surroundings mean for it.
#[derive(Debug, Default, PartialEq)]
pub struct Statement {
    pub words: Vec<Word>,
    /// It may not run, or runs in a subshell: it lies in an `if`, a loop or a function, or after a
    /// test.
    pub is_conditional: bool,
    /// It is part of a pipeline, or runs in the background, so what it sets is lost.
    pub has_own_shell: bool,
    /// What its standard input comes from, if that is not the script's.
    pub input: Word,
    /// It sets variables in passing, as `${NAME:=default}` and `((NAME += 1))` do.
    pub sets_variables: bool,
    /// It closes or replaces a descriptor above 2, which may be `PMI_FD`.
    pub moves_descriptors: bool,
}

/// The script ends inside a quote, a bracket or a block.
#[derive(Debug, PartialEq, thiserror::Error)]
#[error("it has {0} that is never closed")]
pub struct Unclosed(&'static str);

/// Whether an expansion stands inside double quotes.
#[derive(Clone, Copy, PartialEq)]
enum Quoting {
    Quoted,
    Bare,
}

struct Parser<'a> {
    chars: Cursor<'a>,
    statements: Vec<Statement>,
    current: Statement,
    /// How many `if`s, loops and braces are open.
    depth: u32,
    parentheses: u32,
    follows_a_test: bool,
    /// The words that end the here-documents of the current line.
    heredocs: Vec<String>,
    comments: Vec<usize>,
}

pub fn parse(script: &str) -> Result<Vec<Statement>, Unclosed> {
    Ok(read(script)?.statements)
}

/// Returns the lines that have a comment, counted from 0. A `#` in quotes or in a here-document is none.
pub fn lines_with_comments(script: &str) -> Result<Vec<usize>, Unclosed> {
    Ok(read(script)?.comments)
}

fn read(script: &str) -> Result<Parser<'_>, Unclosed> {
    let mut parser = Parser {
        chars: Cursor::new(script),
        statements: Vec::new(),
        current: Statement::default(),
        depth: 0,
        parentheses: 0,
        follows_a_test: false,
        heredocs: Vec::new(),
        comments: Vec::new(),
    };
    while let Some(&next) = parser.chars.peek() {
        parser.token(next)?;
    }
    parser.end_statement();
    if parser.depth > 0 {
        return Err(Unclosed("an if, a loop or a brace"));
    }
    Ok(parser)
}

/// Whether a variable's name may hold this character.
pub fn is_name_character(c: char) -> bool {
    c.is_ascii_alphanumeric() || c == '_'
}

/// The word, if it is plain text.
pub fn literal(word: &Word) -> Option<&str> {
    match &word[..] {
        [Piece::Text(text)] => Some(text),
        _ => None,
    }
}

fn push_text(word: &mut Word, c: char) {
    match word.last_mut() {
        Some(Piece::Text(text)) => text.push(c),
        _ => word.push(Piece::Text(c.into())),
    }
}

/// Whether the inside of `${...}` is `NAME=value` or `NAME:=value`.
fn assigns_a_default(inside: &str) -> bool {
    let after_name = inside.trim_start_matches(is_name_character);
    after_name.trim_start_matches(':').starts_with('=')
}

impl Parser<'_> {
    fn eat(&mut self, c: char) -> bool {
        self.chars.next_if_eq(&c).is_some()
    }

    fn is_next(&mut self, c: char) -> bool {
        self.chars.peek() == Some(&c)
    }

    fn token(&mut self, next: char) -> Result<(), Unclosed> {
        match next {
            ' ' | '\t' => {
                self.chars.next();
            }
            '#' => self.skip_comment(),
            '<' | '>' => self.redirection()?,
            '\n' | ';' | '&' | '|' | '(' | ')' => self.separator(next)?,
            _ => self.word_or_descriptor()?,
        }
        Ok(())
    }

    fn skip_comment(&mut self) {
        self.comments.push(self.chars.line);
        while self.chars.next_if(|c| *c != '\n').is_some() {}
    }

    /// A number right before a redirection, as in `2>log`, names a descriptor.
    fn word_or_descriptor(&mut self) -> Result<(), Unclosed> {
        let word = self.word()?;
        let number = literal(&word).and_then(|text| text.parse::<u32>().ok());
        if let Some(descriptor) = number
            && (self.is_next('<') || self.is_next('>'))
        {
            self.current.moves_descriptors |= descriptor > LAST_STANDARD_DESCRIPTOR;
        } else if !word.is_empty() {
            self.add_word(word);
        }
        Ok(())
    }

    fn add_word(&mut self, word: Word) {
        if self.current.words.is_empty() {
            self.add_first_word(word);
        } else if literal(&word) == Some("{") && self.name() == Some("function") {
            self.current.words.clear();
            self.depth += 1;
        } else {
            self.current.words.push(word);
        }
    }

    /// Only the first word of a statement can be a keyword.
    fn add_first_word(&mut self, word: Word) {
        match literal(&word) {
            Some("if" | "while" | "until" | "{") => self.depth += 1,
            Some("for" | "case" | "select") => {
                self.depth += 1;
                self.current.words.push(word);
            }
            Some("fi" | "done" | "esac" | "}") => self.depth = self.depth.saturating_sub(1),
            Some("then" | "else" | "elif" | "do" | "!" | "time") => {}
            _ => self.current.words.push(word),
        }
    }

    fn name(&self) -> Option<&str> {
        self.current.words.first().and_then(literal)
    }

    fn end_statement(&mut self) {
        let mut statement = std::mem::take(&mut self.current);
        statement.is_conditional = self.depth > 0 || self.parentheses > 0 || self.follows_a_test;
        if !statement.words.is_empty() {
            self.statements.push(statement);
            self.follows_a_test = false;
        }
    }

    /// Reads the separator that starts with `c`, which is the next character.
    fn separator(&mut self, c: char) -> Result<(), Unclosed> {
        self.chars.next();
        if c == '&' && self.is_next('>') {
            return self.redirection();
        }
        if c == '(' && self.is_next('(') {
            // Arithmetic may set variables, and its result is a test's.
            self.current.sets_variables = true;
            self.current.words.push(vec![Piece::Text("test".into())]);
            return self.skip_parentheses();
        }
        if c == '('
            && let Some(word) = self.current.words.last_mut()
            && literal(word).is_some_and(|text| text.ends_with('='))
        {
            // This assigns an array.
            word.push(Piece::Unknown);
            return self.skip_parentheses();
        }
        if c == ')' && self.parentheses == 0 {
            // The words so far were a pattern of a `case`.
            self.current.words.clear();
        }
        self.separate_statements(c);
        Ok(())
    }

    fn separate_statements(&mut self, c: char) {
        // After `cd x &&` the next command is meant to run. After `[ x ] &&` it may not be.
        let is_test = self.follows_a_test || self.name().is_none_or(|name| TESTS.contains(&name));
        let is_pipe_or_background = matches!(c, '|' | '&') && !self.is_next(c);
        self.current.has_own_shell |= is_pipe_or_background;
        // A pipeline may go on in the next line.
        let pipeline_goes_on =
            c == '\n' && self.current.words.is_empty() && self.current.has_own_shell;
        if !pipeline_goes_on {
            self.end_statement();
        }
        match c {
            '|' => {
                if self.eat('|') {
                    self.follows_a_test = true;
                } else {
                    // `|&` is a pipe too.
                    self.eat('&');
                    self.current.has_own_shell = true;
                    self.current.input = vec![Piece::Unknown];
                }
            }
            '&' => {
                let is_and = self.eat('&');
                self.follows_a_test |= is_and && is_test;
            }
            '(' => self.parentheses += 1,
            ')' => self.parentheses = self.parentheses.saturating_sub(1),
            '\n' => self.skip_heredocs(),
            _ => {}
        }
    }

    fn redirection(&mut self) -> Result<(), Unclosed> {
        let operator = self.redirection_operator();
        while self.eat(' ') {}
        if self.eat('(') {
            return self.skip_parentheses();
        }
        let target = self.word()?;
        self.current.moves_descriptors |= literal(&target) == Some("-");
        let is_heredoc = operator.trim_end_matches('-') == "<<";
        if is_heredoc {
            self.heredocs
                .push(literal(&target).unwrap_or_default().into());
            self.current.input = vec![Piece::Unknown];
        } else if operator.starts_with('<') {
            self.current.input = target;
        }
        Ok(())
    }

    fn redirection_operator(&mut self) -> String {
        let mut operator = String::new();
        while let Some(&c) = self.chars.peek() {
            let belongs = matches!(c, '<' | '>' | '&' | '|') || (c == '-' && operator == "<<");
            if !belongs {
                break;
            }
            operator.push(c);
            self.chars.next();
        }
        operator
    }

    fn skip_heredocs(&mut self) {
        for end in std::mem::take(&mut self.heredocs) {
            while self.chars.peek().is_some() {
                let line: String = self.chars.by_ref().take_while(|c| *c != '\n').collect();
                if line.trim_start_matches('\t') == end {
                    break;
                }
            }
        }
    }

    fn word(&mut self) -> Result<Word, Unclosed> {
        let mut word = Word::new();
        while let Some(c) = self.chars.next_if(|c| !" \t\n;&|()<>".contains(*c)) {
            match c {
                '\\' => {
                    if let Some(escaped) = self.chars.next()
                        && escaped != '\n'
                    {
                        push_text(&mut word, escaped);
                    }
                }
                '\'' => self.single_quoted(&mut word)?,
                '"' => self.double_quoted(&mut word)?,
                '$' | '`' => self.expansion(c, &mut word, Quoting::Bare)?,
                '~' if word.is_empty() => word.push(Piece::Variable {
                    name: "HOME".into(),
                    default: None,
                    is_quoted: true,
                }),
                '*' | '?' => word.push(Piece::Unknown),
                _ => push_text(&mut word, c),
            }
        }
        Ok(word)
    }

    fn single_quoted(&mut self, word: &mut Word) -> Result<(), Unclosed> {
        let text = self.skip_to('\'', '\'')?;
        // Empty quotes still make a word.
        if word.is_empty() {
            word.push(Piece::Text(String::new()));
        }
        for c in text.chars() {
            push_text(word, c);
        }
        Ok(())
    }

    fn double_quoted(&mut self, word: &mut Word) -> Result<(), Unclosed> {
        if word.is_empty() && self.is_next('"') {
            word.push(Piece::Text(String::new()));
        }
        loop {
            match self.chars.next().ok_or(Unclosed("a quote"))? {
                '"' => return Ok(()),
                '\\' => {
                    if !self.eat('\n') {
                        let escaped = self.chars.next_if(|c| "$`\"\\".contains(*c));
                        push_text(word, escaped.unwrap_or('\\'));
                    }
                }
                c @ ('$' | '`') => self.expansion(c, word, Quoting::Quoted)?,
                c => push_text(word, c),
            }
        }
    }

    /// Reads what follows `start`, which is a `$` or a backquote.
    fn expansion(
        &mut self,
        start: char,
        word: &mut Word,
        quoting: Quoting,
    ) -> Result<(), Unclosed> {
        if start == '`' {
            self.skip_to('`', '`')?;
            word.push(Piece::Unknown);
            return Ok(());
        }
        if self.eat('(') {
            self.skip_parentheses()?;
            word.push(Piece::Unknown);
            return Ok(());
        }
        let inside = self.parameter()?;
        self.current.sets_variables |= assigns_a_default(&inside);
        let (name, default) = match inside.split_once(":-") {
            Some((name, default)) => (name, Some(default)),
            None => (inside.as_str(), None),
        };
        let is_quoted = quoting == Quoting::Quoted;
        if name.is_empty() {
            if !is_quoted && self.is_next('\'') {
                // $'...' has escapes that we do not follow.
                word.push(Piece::Unknown);
            } else {
                push_text(word, '$');
            }
            return Ok(());
        }
        let is_each_argument = name == "@" || (name == "*" && !is_quoted);
        let default_is_plain = default.is_none_or(|text| !text.contains(['$', '`', '"', '\'']));
        if is_each_argument && default.is_none() {
            word.push(Piece::Arguments);
        } else if name.chars().all(is_name_character) && default_is_plain {
            word.push(Piece::Variable {
                name: name.into(),
                default: default.map(String::from),
                is_quoted,
            });
        } else {
            word.push(Piece::Unknown);
        }
        Ok(())
    }

    /// Reads what a `$` refers to: the inside of braces, one special character, or a name.
    fn parameter(&mut self) -> Result<String, Unclosed> {
        if self.eat('{') {
            return self.skip_to('}', '{');
        }
        let is_special = |c: &char| c.is_ascii_digit() || "@*#?$!-".contains(*c);
        if let Some(special) = self.chars.next_if(is_special) {
            return Ok(special.into());
        }
        let mut name = String::new();
        while let Some(c) = self.chars.next_if(|c| is_name_character(*c)) {
            name.push(c);
        }
        Ok(name)
    }

    /// Skips to the end of a parenthesis that is already open.
    fn skip_parentheses(&mut self) -> Result<(), Unclosed> {
        self.skip_to(')', '(')?;
        Ok(())
    }

    /// Returns the text up to the `close` that matches.
    fn skip_to(&mut self, close: char, open: char) -> Result<String, Unclosed> {
        let is_a_quote = open == close;
        let mut text = String::new();
        let mut depth = 1u32;
        while let Some(c) = self.chars.next() {
            if !is_a_quote && matches!(c, '\'' | '"') {
                let quoted = self.skip_to(c, c)?;
                text.push(c);
                text += &quoted;
                text.push(c);
                continue;
            }
            if c == '\\' && close != '\'' {
                text.push(c);
                text.extend(self.chars.next());
                continue;
            }
            if c == close {
                depth -= 1;
                if depth == 0 {
                    return Ok(text);
                }
            } else if c == open {
                depth += 1;
            }
            text.push(c);
        }
        Err(Unclosed(if is_a_quote { "a quote" } else { "a bracket" }))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each statement's words, with `?` for what is not plain text and `~` before a conditional
    /// one.
    fn outline(script: &str) -> Vec<String> {
        let show = |statement: &Statement| {
            let words: Vec<_> = statement
                .words
                .iter()
                .map(|word| literal(word).unwrap_or("?"))
                .collect();
            format!(
                "{}{}",
                if statement.is_conditional { "~" } else { "" },
                words.join("|")
            )
        };
        parse(script).unwrap().iter().map(show).collect()
    }

    #[test]
    fn quotes_redirections_and_comments_are_no_words() {
        let script = "cd 'a b' && x \"c\"\\ d \\\n  '' >log 2>&1 | tee -a $(date; echo ')('); # y\ncat <<-END\n\tz\n\tEND\nw &>log";
        assert_eq!(
            outline(script),
            ["cd|a b", "x|c d|", "tee|-a|?", "cat", "w"]
        );
    }

    #[test]
    fn what_may_not_run_is_conditional() {
        let script =
            "a || b; if c; then d; fi; (e); f() { g; }; case $x in 1) h;; esac; list=(i j); k";
        assert_eq!(
            outline(script),
            ["a", "~b", "~c", "~d", "~e", "f", "~g", "~h", "?", "k"]
        );
    }

    #[test]
    fn what_is_never_closed_is_an_error() {
        for script in ["echo 'a", "echo \"a", "echo $(a", "if a; then b"] {
            assert!(parse(script).is_err(), "{script}");
        }
    }
}
