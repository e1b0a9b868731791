use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::{Field, Placeholder, Template};

fn escape(text: &str) -> String {
    text.replace('<', "<<").replace('>', ">>")
}

fn write(template: &Template) -> String {
    let mut source = escape(&template.head);
    for (placeholder, text) in &template.tail {
        source += &format!("<{}", placeholder.root);
        for field in &placeholder.fields {
            source += &match field {
                Field::Named(name) => format!(".{name}"),
                Field::Index(index) => format!(".{index}"),
                Field::Method(name) => format!(".{name}()"),
            };
        }
        source += &format!(">{}", escape(text));
    }
    source
}

const TEXT: &str = "([<>{}#:. \n]|\\PC){1,6}";
const NAME: &str = "[a-zé名][a-z0-9_]{0,2}";

fn templates() -> impl Strategy<Value = Template> {
    let field = prop_oneof![
        NAME.prop_map(Field::Named),
        NAME.prop_map(Field::Method),
        any::<u16>().prop_map(Field::Index)
    ];
    let placeholder = (NAME, prop::collection::vec(field, 0..3))
        .prop_map(|(root, fields)| Placeholder { root, fields });
    (TEXT, prop::collection::vec((placeholder, TEXT), 0..4))
        .prop_map(|(head, tail)| Template { head, tail })
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 2_000,
        rng_seed: RngSeed::Fixed(0x10c4),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn a_written_template_parses_back_to_itself(template in templates()) {
        prop_assert_eq!(Template::parse(&write(&template)), Ok(template));
    }

    #[test]
    fn any_source_is_read_without_loss_or_rejected_with_a_fix(source in "[<<>>{}#.a0_é² ()]{0,10}") {
        let checked = Template::parse(&source)
            .and_then(|template| template.reject_other_placeholder_styles(&["a"]).map(|()| template));
        match checked {
            Ok(template) => prop_assert_eq!(write(&template), source),
            Err(message) => prop_assert!(message.contains("; "), "{}", message),
        }
    }

    #[test]
    fn touching_placeholders_are_rejected_anywhere(template in templates(), text in TEXT) {
        let source = format!("{}<a><b>{}", write(&template), escape(&text));
        prop_assert!(Template::parse(&source).unwrap_err().contains("nothing separates `<a>`"));
    }
}

#[test]
fn literal_brackets_may_surround_a_placeholder() {
    let template = Template::parse("<<<id>>>").unwrap();
    assert_eq!(template.texts().collect::<Vec<_>>(), ["<", ">"]);
}

#[test]
fn a_raw_name_is_the_same_as_a_plain_one() {
    let plain = Template::parse("<type.fn>").unwrap();
    assert_eq!(Template::parse("<r#type.r#fn>"), Ok(plain));
}

#[test]
fn only_names_indexes_and_calls_without_arguments_make_a_placeholder() {
    for inside in [
        "a.", ".a", "0", "a.01", "a.+1", "a.self", "a._", "a()", " a", "a²", "a:?", "r#", "a.0()",
        "a.b(1)", "a.b()()", "a.b(", "a.self()",
    ] {
        let message = Template::parse(&format!("<{inside}>")).unwrap_err();
        assert!(message.contains("is not a placeholder"), "{inside}");
    }
}

#[test]
fn the_length_limit_counts_unescaped_bytes() {
    assert!(Template::parse(&"<<".repeat(4096)).is_ok());
    assert!(
        Template::parse(&"é".repeat(2049))
            .unwrap_err()
            .contains("4098 bytes")
    );
}

#[test]
fn other_placeholder_styles_are_rejected_only_around_an_argument() {
    let check = |source| Template::parse(source)?.reject_other_placeholder_styles(&["id"]);
    for source in [
        "{id}", "a:#id:b", "${id}", "#{id}", "{id.0}", "{id:?}", "{r#id}",
    ] {
        assert!(check(source).unwrap_err().contains("write `<"), "{source}");
    }
    for source in [
        "{<id>}",
        "#<id>",
        "{ids}",
        "#identity",
        "{id",
        "{id:<id>}",
        "{}",
        "id",
    ] {
        assert_eq!(check(source), Ok(()), "{source}");
    }
}
