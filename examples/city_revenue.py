"""The revenue of each city, from two PostgreSQL tables that Debezium captures, kept current in a third table.

The tables are customers (id, city) and orders (id, customer, total, status), each with the primary key id. With
topic.prefix=shop, Debezium writes their changes to the topics shop.public.customers and shop.public.orders. The result
is city_revenue (city, orders, revenue). Orders move with their customer, and leave when cancelled or deleted.

dstream run examples/city_revenue.py --checkpoint ckpt -- localhost:9092 postgresql://me@localhost/reports
"""

import argparse

from dstream import StreamingContext

QUERY = """
    SELECT city, count(*) AS orders, sum(total) AS revenue
    FROM orders JOIN customers ON orders.customer = customers.id
    WHERE status <> 'cancelled'
    GROUP BY city
"""

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("servers", help="Kafka's brokers")
    parser.add_argument("database", help="where the result goes")
    args = parser.parse_args()

    ssc = StreamingContext(batchDuration="1s")
    customers = ssc.kafkaStream(args.servers, "shop.public.customers", "debezium-json")
    orders = ssc.kafkaStream(args.servers, "shop.public.orders", "debezium-json")
    ssc.sql(QUERY, customers=customers, orders=orders).toDatabase(args.database, "city_revenue")
    ssc.start()
    ssc.awaitTermination()
