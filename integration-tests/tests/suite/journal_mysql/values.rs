//! Columns whose values the log stores in another form than a SELECT gives.

use super::Replica;
use crate::lab::Mysql;

#[test]
fn text_in_every_character_set_of_the_server_arrives() {
    let source = Mysql::new();
    let listed = source.sql("SELECT character_set_name FROM information_schema.character_sets WHERE character_set_name <> 'binary'");
    let charsets: Vec<&str> = listed.lines().collect();
    let columns: Vec<String> =
        charsets.iter().map(|name| format!("in_{name} text CHARACTER SET {name}")).collect();
    source.sql(&format!(
        "CREATE TABLE t (id int PRIMARY KEY, label enum('中', '文') CHARACTER SET gbk, padded char(4) CHARACTER SET utf32, {})",
        columns.join(", ")
    ));
    let replica = Replica::started(&source, &["t"]);
    // The server puts a question mark for each character that a set lacks.
    let sample = "aZ~{ é€ÿŁő жЩї αΩ אב عر ไทย აბ Աբ 中文丂齄 表ソｱﾝ①～丄 한글 ḿ\u{0452} 😀𠀀";
    let values: Vec<String> =
        charsets.iter().map(|name| format!("CONVERT('{sample}' USING {name})")).collect();
    let insert = format!("INSERT INTO t VALUES (1, '文', 'é ', {})", values.join(", "));
    assert_eq!(replica.reloaded_after(&insert), "");
}

#[test]
fn invisible_generated_and_indexed_columns_arrive() {
    let source = Mysql::new();
    // Each of these indexes gives the table a hidden column.
    let index = if source.is_mariadb() { "UNIQUE (body)" } else { "INDEX ((id * 3))" };
    source.sql(&format!(
        "CREATE TABLE t (id int PRIMARY KEY, body text, unseen int INVISIBLE, twice int AS (id * 2) VIRTUAL, {index})"
    ));
    let replica = Replica::new(&source, &["t"]);
    replica.run().succeeded();
    source.sql(
        "INSERT INTO t (id, body, unseen) VALUES (1, 'a', 7), (2, 'b', 8); UPDATE t SET id = 3 WHERE id = 2",
    );
    replica.run().succeeded();
    assert_eq!(
        replica.lab.target.sql("SELECT id, body, unseen, twice FROM t ORDER BY id"),
        "1|a|7|2\n3|b|8|6"
    );
}

#[test]
fn mariadbs_compressed_columns_and_addresses_arrive_as_a_select_gives_them() {
    let source = Mysql::new();
    if !source.is_mariadb() {
        return;
    }
    source.sql(
        "CREATE TABLE packed (id int PRIMARY KEY, a varchar(255) COMPRESSED CHARACTER SET latin1, b text COMPRESSED, c enum('x', 'y'));
         CREATE TABLE addresses (id int PRIMARY KEY AUTO_INCREMENT, a inet6, b inet4, c uuid)",
    );
    let replica = Replica::started(&source, &["packed", "addresses"]);
    let changes = "INSERT INTO packed VALUES (1, '', 'short', 'x'), (2, repeat('é', 255), repeat('long ', 999), 'y');
        SET column_compression_zlib_wrap = ON; INSERT INTO packed VALUES (3, NULL, repeat('wrapped ', 99), 'y');
        INSERT INTO addresses (a) VALUES ('::1.2.3.4'), ('::ffff:1.2.3.4'), ('::'), ('::1'), ('::0.1.0.0'), ('1:0:2:3:4:5:6:7'),
            ('1:0:0:2:0:0:3:4'), ('1:0:2:0:0:0:3:4'), ('1:2:3:4:5:6:7:0'), ('0:1:2:3:4:5:6:7'), ('1:2:3:4:5:6:7:8'), ('::fffe:1.2.3.4');
        INSERT INTO addresses (b, c) VALUES ('10.0.0.0', '11223344-5566-1788-99aa-bbccddeeff00'), ('0.0.0.0', '11223344-5566-7788-99aa-000000000000')";
    assert_eq!(replica.reloaded_after(changes), "");
}

#[test]
fn a_compressed_column_that_is_left_out_is_passed_over() {
    let source = Mysql::new();
    if !source.is_mariadb() {
        return;
    }
    source.sql("CREATE TABLE t (id int PRIMARY KEY, body text COMPRESSED, n int)");
    let mut replica = Replica::new(&source, &["t"]);
    replica.job = replica.job.replace("mode: journal", "mode: journal, columns: [id, n]");
    replica.run().succeeded();
    source.sql("INSERT INTO t VALUES (1, repeat('long ', 999), 7)");
    replica.run().succeeded();
    assert_eq!(replica.lab.target.sql("SELECT * FROM t"), "1|7");
}
